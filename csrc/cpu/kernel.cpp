// Runs a plan's tasks on the OpenMP threads, and reduces their partial sums in a fixed order.
// This file is compiled once per instruction set.
#include "attention.h"
#include "score_stats.h"

namespace axattn::AXATTN_ISA {
namespace {

template <class Layout>
class PlanExecutor {
  using T = typename Layout::T;

 public:
  PlanExecutor(const Problem& problem, const Plan& plan, char* workspace)
      : problem_(problem),
        plan_(plan),
        workspace_(workspace),
        tables_(problem, plan, get_buffer(plan.tables_offset)),
        table_numel_(plan.table_numel),
        is_score_stats_(problem.output_mode == OutputMode::score_stats) {}

  void run() {
    tables_.expand_inputs();
#pragma omp parallel for num_threads(plan_.thread_count) schedule(static, 1)
    for (int thread = 0; thread < plan_.thread_count; ++thread) run_tasks(thread);
    if (is_score_stats_ && !problem_.is_backward) reduce_score_stats();
    if (problem_.is_backward) reduce_parameter_grads();
    if (problem_.is_backward && plan_.query_split_count > 1) reduce_dkdv();
  }

 private:
  // Takes tasks from the shared counter until none are left.
  void run_tasks(int thread) {
    char* const scratch = get_scratch(thread);
    __builtin_memset(scratch, 0, plan_.scratch_bytes - plan_.dkdv_bytes);
    for (Index task;
         (task = __atomic_fetch_add(&next_task_, 1, __ATOMIC_RELAXED)) < plan_.task_count;) {
      const Range items = get_work_items(task);
      const PartialSums<T> partials = init_partial_sums(task);
      for (Index item = items.start; item < items.stop; ++item) {
        const BatchContext<Layout> context(problem_, plan_, tables_, scratch,
                                           item / plan_.query_split_count);
        const Index split = item % plan_.query_split_count;
        const Range rows{split * plan_.query_row_count / plan_.query_split_count,
                         (split + 1) * plan_.query_row_count / plan_.query_split_count};
        if (!problem_.is_backward) {
          is_score_stats_ ? ScoreStats(context).run_forward(rows, partials)
                          : Attention(context).run_forward(rows);
          continue;
        }
        const bool is_single_split = plan_.query_split_count == 1;
        char* const dkdv = is_single_split
                               ? scratch + plan_.dk_offset
                               : get_dkdv_partial(split, item / plan_.query_split_count);
        __builtin_memset(dkdv, 0, plan_.dkdv_bytes);
        is_score_stats_ ? ScoreStats(context).run_backward(rows, partials, dkdv)
                        : Attention(context).run_backward(rows, partials, dkdv);
        if (is_single_split) context.store_dkdv(dkdv);
      }
    }
  }

  // A task covers either several complete slices of the bias gradient, or a part of one slice.
  Range get_bias_slices(Index task) const {
    const Index group_count = plan_.task_count / plan_.tasks_per_slice;
    const Index group = task / plan_.tasks_per_slice;
    return {group * plan_.bias_grad_dims.size / group_count,
            (group + 1) * plan_.bias_grad_dims.size / group_count};
  }

  Range get_work_items(Index task) const {
    const Range slices = get_bias_slices(task);
    const Index items_per_slice = plan_.batches_per_slice * plan_.query_split_count;
    const Index task_in_slice = task % plan_.tasks_per_slice;
    const Index start = slices.start * items_per_slice;
    const Index item_count = (slices.stop - slices.start) * items_per_slice;
    return {start + task_in_slice * item_count / plan_.tasks_per_slice,
            start + (task_in_slice + 1) * item_count / plan_.tasks_per_slice};
  }

  // Zeroes the task's partial sums and returns them.
  PartialSums<T> init_partial_sums(Index task) const {
    const Index head_count = problem_.dim_sizes[kHead];
    if (!problem_.is_backward) {
      if (is_score_stats_) {
        __builtin_memset(get_score_stat_partial(task), 0,
                         head_count * kScoreStatCount * sizeof(double));
      }
      return {tables_, {}, {}, get_score_stat_partial(task)};
    }
    T* const grad_tables = get_buffer(plan_.table_partials_offset) + task * table_numel_;
    T* const grad_scale = get_buffer(plan_.scale_partials_offset) + task * head_count;
    __builtin_memset(grad_tables, 0, table_numel_ * sizeof(T));
    __builtin_memset(grad_scale, 0, head_count * sizeof(T));
    TensorRef grad_bias = problem_.grads.bias;
    if (grad_bias.data) {
      T* const partial = get_bias_partial(task % plan_.tasks_per_slice);
      const Range slices = get_bias_slices(task);
      const Index slice_numel = plan_.bias_grad_numel / plan_.bias_grad_dims.size;
      const Index numel = (slices.stop - slices.start) * slice_numel;
      __builtin_memset(partial + slices.start * slice_numel, 0, numel * sizeof(T));
      grad_bias.data = partial;
    }
    return {{problem_, plan_, grad_tables}, grad_scale, grad_bias, {}};
  }

  // The first task of each slice accumulates directly into the bias gradient.
  T* get_bias_partial(Index task_in_slice) const {
    if (task_in_slice == 0) return static_cast<T*>(problem_.grads.bias.data);
    return get_buffer(plan_.bias_partials_offset) + (task_in_slice - 1) * plan_.bias_grad_numel;
  }

  // Sums the tasks' partial gradients of the tables, the scale and the bias.
  void reduce_parameter_grads() const {
    T* const grad_tables = get_buffer(plan_.table_partials_offset);
    add_partials(grad_tables, grad_tables + table_numel_, plan_.task_count - 1, table_numel_);
    ExpandedTables<T>(problem_, plan_, grad_tables).reduce_into_grads();
    if (T* grad_scale = static_cast<T*>(problem_.grads.scale.data)) {
      add_partials(grad_scale, get_buffer(plan_.scale_partials_offset), plan_.task_count,
                   problem_.dim_sizes[kHead]);
    }
    add_partials(get_bias_partial(0), get_bias_partial(1), plan_.tasks_per_slice - 1,
                 plan_.bias_grad_numel);
  }

  // Returns the task's sums, [head_count, kScoreStatCount].
  double* get_score_stat_partial(Index task) const {
    const Index numel = problem_.dim_sizes[kHead] * kScoreStatCount;
    return reinterpret_cast<double*>(get_buffer(plan_.score_stat_partials_offset)) + task * numel;
  }

  void reduce_score_stats() const {
    for (Index head = 0; head < problem_.dim_sizes[kHead]; ++head) {
      for (int stat = 0; stat < (problem_.inputs.tables[kRelQ].data ? kScoreStatCount : 2);
           ++stat) {
        double sum = 0;
        for (Index task = 0; task < plan_.task_count; ++task) {
          sum += get_score_stat_partial(task)[head * kScoreStatCount + stat];
        }
        static_cast<T*>(problem_.out.data)[head * problem_.out.sequence_strides[kHead] + stat] =
            T(sum);
      }
    }
  }

  char* get_dkdv_partial(Index split, Index batch_index) const {
    const Index partial_index = split * plan_.batches_per_slice + batch_index;
    return workspace_ + plan_.dkdv_partials_offset + partial_index * plan_.dkdv_bytes;
  }

  // Sums dk and dv over the query splits, and stores them.
  void reduce_dkdv() const {
    T* const total = get_buffer(plan_.dkdv_partials_offset);
    const Index numel = plan_.batches_per_slice * plan_.dkdv_bytes / Index(sizeof(T));
    add_partials(total, total + numel, plan_.query_split_count - 1, numel);
#pragma omp parallel for num_threads(plan_.thread_count) schedule(static, 1)
    for (int thread = 0; thread < plan_.thread_count; ++thread) {
      for (Index batch_index = thread; batch_index < plan_.batches_per_slice;
           batch_index += plan_.thread_count) {
        const BatchContext<Layout> context(problem_, plan_, tables_, get_scratch(thread),
                                           batch_index);
        context.store_dkdv(get_dkdv_partial(0, batch_index));
      }
    }
  }

  // Adds each row of `partials`, [partial_count, numel], to `total`, [numel].
  void add_partials(T* total, const T* partials, Index partial_count, Index numel) const {
    constexpr Index kChunkSize = 4096;
    if (partial_count == 0) return;
#pragma omp parallel for num_threads(plan_.thread_count) if (numel > 4 * kChunkSize)
    for (Index start = 0; start < numel; start += kChunkSize) {
      const Index stop = min(start + kChunkSize, numel);
      for (Index partial = 0; partial < partial_count; ++partial) {
        for (Index index = start; index < stop; ++index) {
          total[index] += partials[partial * numel + index];
        }
      }
    }
  }

  char* get_scratch(int thread) const {
    return workspace_ + plan_.scratch_offset + thread * plan_.scratch_bytes;
  }

  T* get_buffer(Index byte_offset) const { return reinterpret_cast<T*>(workspace_ + byte_offset); }

  const Problem& problem_;
  const Plan& plan_;
  char* const workspace_;
  const ExpandedTables<T> tables_;
  const Index table_numel_;
  const bool is_score_stats_;
  Index next_task_ = 0;
};

// T is the accumulator type.
template <class T>
void dispatch_vectorization(const Problem& problem, const Plan& plan, char* workspace) {
  if (plan.vectorization == Vectorization::across_sequences) {
    PlanExecutor<AcrossSequences<T>>(problem, plan, workspace).run();
  } else {
    PlanExecutor<AcrossQueries<T>>(problem, plan, workspace).run();
  }
}

void run_plan(const Problem& problem, const Plan& plan, char* workspace) {
  (problem.dtype == DType::float64 ? dispatch_vectorization<double>
                                   : dispatch_vectorization<float>)(problem, plan, workspace);
}

}  // namespace

extern const Kernel kernel;
const Kernel kernel{{kLaneCount<float>, kBlockM}, {kLaneCount<double>, kBlockM}, run_plan};

}  // namespace axattn::AXATTN_ISA
