// The position tables in the layout that gemm.h reads. An expanded table has one entry for every
// relative offset in the span, so that the inner loops need not clamp offsets to the radius.
#pragma once

#include "vector_layout.h"

namespace axattn::AXATTN_ISA {

// A view of Plan::table_numel elements, which hold either the tables or their gradients.
template <class T>
class ExpandedTables {
 public:
  ExpandedTables(const Problem& problem, const Plan& plan, T* data)
      : problem_(problem), plan_(plan), data_(data) {}

  // Returns one head's table of the given TableKind, or a null view if `operands` lacks it.
  TableRef<T> get_table(const Operands& operands, int kind, Index head) const {
    if (!operands.tables[kind].data) return {};
    const Index channel = head % plan_.table_head_count * plan_.table_channel_count +
                          plan_.table_first_channels[kind];
    T* const start = data_ + plan_.decomposed_rel_numel + channel * plan_.table_pitch;
    return {start + plan_.table_origin, plan_.table_pitch};
  }

  // Returns [axis_count * 2 * max_axis_length, head_dim_qk], packed like the keys of AcrossQueries.
  PackedMatrix<T> get_decomposed_rel() const {
    return {reinterpret_cast<Vec<T>*>(data_), plan_.qk_pitch};
  }

  void expand_inputs() const {
    __builtin_memset(data_, 0, plan_.table_numel * sizeof(T));
    for_each_entry(problem_.inputs, [](T& expanded, T& original) { expanded = original; });
  }

  void reduce_into_grads() const {
    for_each_entry(problem_.grads, [](T& expanded, T& original) { original += expanded; });
  }

 private:
  // Calls function(expanded, original) with each entry in the span and its element in `operands`.
  template <class Function>
  void for_each_entry(const Operands& operands, Function function) const {
    const Index channel_counts[kTableCount] = {problem_.head_dim_qk, problem_.head_dim_qk,
                                               problem_.head_dim_v, 1};
    for (int kind = 0; kind < kTableCount; ++kind) {
      const TensorRef& tensor = operands.tables[kind];
      const Index radius = problem_.table_radii[kind];
      for (Index head = 0; tensor.data && head < plan_.table_head_count; ++head) {
        const TableRef<T> table = get_table(operands, kind, head);
        for (Index offset = -plan_.table_span_left; offset <= plan_.table_span_right; ++offset) {
          T* row = static_cast<T*>(tensor.data) + head * tensor.sequence_strides[kHead] +
                   (radius + max(-radius, min(radius, offset))) * tensor.position_stride;
          for (Index channel = 0; channel < channel_counts[kind]; ++channel) {
            function(*table.get_pointer(offset, channel), row[channel * tensor.channel_stride]);
          }
        }
      }
    }
    const TensorRef& tensor = operands.decomposed_rel;
    for (Index axis = 0; tensor.data && axis < problem_.axis_count; ++axis) {
      for (Index row_index = 0; row_index < 2 * problem_.max_axis_length - 1; ++row_index) {
        T* row = static_cast<T*>(tensor.data) + axis * tensor.sequence_strides[kHead] +
                 row_index * tensor.position_stride;
        for (Index channel = 0; channel < problem_.head_dim_qk; ++channel) {
          function(*AcrossQueries<T>::get_key_pointer(
                       get_decomposed_rel(), 2 * axis * problem_.max_axis_length + row_index,
                       channel),
                   row[channel * tensor.channel_stride]);
        }
      }
    }
  }

  const Problem& problem_;
  const Plan& plan_;
  T* data_;
};

}  // namespace axattn::AXATTN_ISA
