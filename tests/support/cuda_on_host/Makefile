# Builds csrc/cuda as C++, with this directory's headers in place of CUDA's. __init__.py runs it.
SOURCE_DIRECTORY := ../../../csrc
HEADERS := $(wildcard *.h $(addprefix $(SOURCE_DIRECTORY)/,*.h cuda/*.h cuda/*.cuh))
COMPILE := $(CXX) -std=c++20 -O1 -g1 -fPIC -fvisibility=hidden -fno-strict-aliasing -I. \
	-Wall -Wextra -Werror -Wno-unknown-pragmas $(SANITIZER_FLAGS)
OBJECTS := $(addprefix $(OUTPUT_DIRECTORY)/,binding.o device.o float16.o bfloat16.o float32.o)

$(OUTPUT_DIRECTORY)/_cuda.so: $(OBJECTS)
	$(COMPILE) -shared $^ -o $@

$(OUTPUT_DIRECTORY)/binding.o: $(SOURCE_DIRECTORY)/cuda/binding.cpp $(HEADERS)
	$(COMPILE) -O0 $(INCLUDE_FLAGS) -c $< -o $@

$(OUTPUT_DIRECTORY)/device.o: $(SOURCE_DIRECTORY)/cuda/device.cu $(HEADERS)
	$(COMPILE) -x c++ -c $< -o $@

$(OUTPUT_DIRECTORY)/%.o: $(SOURCE_DIRECTORY)/cuda/launch.cu $(HEADERS)
	$(COMPILE) -DAXATTN_DTYPE=$* -x c++ -c $< -o $@
