// Converts Python's arguments to a Problem. The Python package has already validated them.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <map>
#include <string>
#include <vector>

#include "problem.h"

namespace axattn {

namespace py = pybind11;

// Maps the Python name of each tensor to its field in `problem`.
inline std::map<std::string, TensorRef*> get_tensors_by_name(Problem& problem) {
  std::map<std::string, TensorRef*> tensors{
      {"query_mask", &problem.query_mask},
      {"key_mask", &problem.key_mask},
      {"window_indices", &problem.window_indices},
      {"table_row_offsets", &problem.table_row_offsets},
      {"coordinates", &problem.coordinates},
      {"mean_shift", &problem.mean_shift},
      {"dropout_seeds", &problem.dropout_seeds},
      {"softmax_stats", &problem.softmax_stats},
      {"out", &problem.out},
      {"out_rel", &problem.auxiliary_out},
      {"lse", &problem.auxiliary_out},
      {"grad_out", &problem.grad_out},
      {"grad_out_rel", &problem.grad_auxiliary_out},
      {"grad_lse", &problem.grad_auxiliary_out}};
  for (Operands* operands : {&problem.inputs, &problem.grads}) {
    const std::string prefix = operands == &problem.grads ? "grad_" : "";
    tensors.insert({{prefix + "q", &operands->q},
                    {prefix + "k", &operands->k},
                    {prefix + "v", &operands->v},
                    {prefix + "scale", &operands->scale},
                    {prefix + "rel_q", &operands->tables[kRelQ]},
                    {prefix + "rel_k", &operands->tables[kRelK]},
                    {prefix + "rel_v", &operands->tables[kRelV]},
                    {prefix + "bias_table", &operands->tables[kBiasTable]},
                    {prefix + "bias", &operands->bias},
                    {prefix + "decomposed_rel", &operands->decomposed_rel}});
  }
  return tensors;
}

// A Problem without its data pointers. Python caches it for calls with the same shapes and strides.
class ProblemLayout {
 public:
  // `descriptor` is a ProblemDescriptor of axattn/backends/native.py.
  explicit ProblemLayout(const py::object& descriptor) {
    problem_.dtype = DType(descriptor.attr("dtype").cast<int>());
    problem_.output_mode = OutputMode(descriptor.attr("output_mode").cast<int>());
    problem_.scale = descriptor.attr("scale").cast<double>();
    problem_.dropout_threshold = descriptor.attr("dropout_threshold").cast<Index>();
    const auto radii = descriptor.attr("table_radii").cast<std::array<Index, kTableCount>>();
    for (int kind = 0; kind < kTableCount; ++kind) problem_.table_radii[kind] = radii[kind];
    read_shape(descriptor.attr("shape"));
    read_strides(descriptor.attr("strides").cast<py::dict>());
  }

  // `data_pointers` is in the order of the descriptor's `strides`.
  Problem bind_pointers(const std::vector<std::uintptr_t>& data_pointers) const {
    Problem problem = problem_;
    for (std::size_t index = 0; index < field_offsets_.size(); ++index) {
      char* const field = reinterpret_cast<char*>(&problem) + field_offsets_[index];
      reinterpret_cast<TensorRef*>(field)->data = reinterpret_cast<void*>(data_pointers.at(index));
    }
    return problem;
  }

  static void register_class(py::module_& module) {
    py::class_<ProblemLayout>(module, "ProblemLayout", py::module_local())
        .def(py::init<const py::object&>());
  }

 private:
  // `shape` is a ProblemShape of axattn/_core/problem.py.
  void read_shape(const py::object& shape) {
    auto get_size = [&](const char* name) { return shape.attr(name).cast<Index>(); };
    problem_.dim_sizes[kBatch] = get_size("batch_size");
    problem_.dim_sizes[kOuter] = get_size("outer_size");
    problem_.dim_sizes[kInner] = get_size("inner_size");
    problem_.dim_sizes[kHead] = get_size("head_count");
    problem_.seqlen_q = get_size("seqlen_q");
    problem_.seqlen_k = get_size("seqlen_k");
    problem_.head_dim_qk = get_size("head_dim_qk");
    problem_.head_dim_v = get_size("head_dim_v");
    problem_.span_left = get_size("span_left");
    problem_.span_right = get_size("span_right");
    problem_.padded_row_length = get_size("padded_row_length");
    problem_.axis_count = get_size("axis_count");
    problem_.max_axis_length = get_size("max_axis_length");
  }

  // Each value holds the strides of (batch, outer, inner, head, position, channel).
  void read_strides(const py::dict& strides_by_name) {
    problem_.is_backward = strides_by_name.contains("grad_out");
    const auto tensors = get_tensors_by_name(problem_);
    for (const auto& [name, strides] : strides_by_name) {
      const auto [batch, outer, inner, head, position, channel] =
          strides.cast<std::array<Index, kSequenceDimCount + 2>>();
      TensorRef* const tensor = tensors.at(name.cast<std::string>());
      *tensor = {nullptr, {batch, outer, inner, head}, position, channel};
      field_offsets_.push_back(reinterpret_cast<char*>(tensor) -
                               reinterpret_cast<char*>(&problem_));
    }
  }

  Problem problem_{};
  std::vector<std::ptrdiff_t> field_offsets_;  // the byte offset of each TensorRef in a Problem
};

// Owns temporary memory. `allocate` is a Python function that returns a uint8 tensor.
struct Workspace {
  Workspace(const py::function& allocate, Index byte_count)
      : tensor(allocate(byte_count)),
        data(reinterpret_cast<char*>(tensor.attr("data_ptr")().cast<std::uintptr_t>())) {}

  const py::object tensor;
  char* const data;
};

}  // namespace axattn
