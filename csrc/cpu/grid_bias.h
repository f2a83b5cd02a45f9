// The position biases of a sequence that is a flattened grid or window. Such a sequence has no
// span limit, so each row of scores covers all keys.
#pragma once

#include "gemm.h"

namespace axattn::AXATTN_ISA {

// Adds the relative position bias of a multi-dimensional table:
//   scores[i, j] += bias_table[table_offset(key j) - table_offset(query i)]
// The sequence consists of grid rows of padded_row_length positions. table_row_offsets holds the
// table offset of each grid row's first position, and the offsets are consecutive within the row.
template <class Layout>
struct BiasTableLookup {
  using T = typename Layout::T;
  using Vector = Vec<T>;

  const Problem& problem;

  void add_to_scores(Vector* scores, Index row, TableRef<T> table) const {
    const Index query_offset = get_query_offset(row), row_length = problem.padded_row_length;
    for (Index grid_row = 0; grid_row * row_length < problem.seqlen_k;
         ++grid_row, scores += row_length) {
      const Index offset = get_key_row_offset(grid_row) - query_offset;
      for (Index column = 0; column < row_length; ++column) {
        scores[column] += Layout::load_entry(table, offset + column, 0);
      }
    }
  }

  // The inner loop is over grid rows. Over columns, each load would partially overlap the previous
  // store, and stall because store forwarding fails.
  void accumulate_grad(TableRef<T> grad_table, Index row, const Vector* ds) const {
    const Index query_offset = get_query_offset(row), row_length = problem.padded_row_length;
    const Index grid_row_count = problem.seqlen_k / row_length;
    for (Index column = 0; column < row_length; ++column) {
      for (Index grid_row = 0; grid_row < grid_row_count; ++grid_row) {
        Layout::add_to_entry(grad_table, get_key_row_offset(grid_row) + column - query_offset,
                             ds[grid_row * row_length + column]);
      }
    }
  }

 private:
  // Returns [2, grid rows]: the offsets for queries, then those for keys.
  const std::int32_t* get_row_offsets() const {
    return static_cast<const std::int32_t*>(problem.table_row_offsets.data);
  }
  Index get_key_row_offset(Index grid_row) const {
    return get_row_offsets()[problem.table_row_offsets.channel_stride + grid_row];
  }
  Index get_query_offset(Index row) const {
    const Index i = row * Layout::kPositionsPerRow;
    return get_row_offsets()[i / problem.padded_row_length] + i % problem.padded_row_length;
  }
};

// Adds the decomposed relative position bias:
//   scores[i, j] += sum_axis q[i] . decomposed_rel[axis, coords[axis, j] - coords[axis, i]]
//
// A GEMM multiplies q with the rows of decomposed_rel, as if they were keys that all lanes share.
// The result, axis_bias, is indexed by the relative offset. Shifting it by the query's coordinate
// gives coordinate_bias, which is indexed by the key's coordinate.
template <class Layout>
class DecomposedRelBias {
  using T = typename Layout::T;
  using Vector = Vec<T>;
  using TableLayout = AcrossQueries<T>;
  using Gemm = Gemms<TableLayout>;

 public:
  // axis_bias is [rows, axis_count * 2 * max_axis_length]. coordinate_bias is
  // [axis_count, max_axis_length], with an extra column -1 for keys that have no coordinate.
  DecomposedRelBias(const Problem& problem, PackedMatrix<T> decomposed_rel,
                    PackedMatrix<T> axis_bias, PackedMatrix<T> coordinate_bias)
      : problem_(problem),
        offsets_{0, (problem.axis_count * 2 * problem.max_axis_length + kBlockN - 1) & -kBlockN},
        decomposed_rel_(decomposed_rel),
        axis_bias_(axis_bias),
        coordinate_bias_(coordinate_bias) {}

  void compute_axis_bias(Range rows, PackedMatrix<T> q) const {
    Gemm::gemm_qk(axis_bias_, rows, offsets_, problem_.head_dim_qk, q, decomposed_rel_, {}, {}, {});
  }

  void add_to_scores(Vector* scores, Index row) const {
    zero_coordinate_bias();
    for_each_entry(row, [](auto& by_coordinate, auto& by_offset) { by_coordinate = by_offset; });
    for (Index axis = 0; axis < problem_.axis_count; ++axis) {
      const std::int32_t* const coords = get_coordinates(axis);
      const Vector* const bias = coordinate_bias_[axis];
      for (Index j = 0, seqlen_k = problem_.seqlen_k; j < seqlen_k; ++j) {
        scores[j] += bias[coords[j]];
      }
    }
  }

  // Overwrites one row of axis_bias with its gradient.
  void compute_axis_bias_grad(const Vector* ds, Index row) const {
    zero_coordinate_bias();
    for (Index axis = 0; axis < problem_.axis_count; ++axis) {
      const std::int32_t* const coords = get_coordinates(axis);
      Vector* const grad = coordinate_bias_[axis];
      for (Index j = 0, seqlen_k = problem_.seqlen_k; j < seqlen_k;) {
        const std::int32_t coordinate = coords[j];
        Vector sum = ds[j];
        while (++j < seqlen_k && coords[j] == coordinate) sum += ds[j];
        grad[coordinate] += sum;
      }
    }
    __builtin_memset(axis_bias_[row], 0, offsets_.stop * sizeof(Vector));
    for_each_entry(row, [](auto& by_coordinate, auto& by_offset) { by_offset = by_coordinate; });
  }

  // This and accumulate_table_grad read the result of compute_axis_bias_grad.
  void accumulate_dq(PackedMatrix<T> dq, Range rows) const {
    Gemm::gemm_pv(dq, rows, offsets_, problem_.head_dim_qk, axis_bias_, decomposed_rel_, {});
  }

  void accumulate_table_grad(PackedMatrix<T> grad_table, Range panel, PackedMatrix<T> q) const {
    constexpr Index kUnlimited = Index(1) << 40;
    const Span<TableLayout> full_span{offsets_.stop, kUnlimited, kUnlimited};
    Gemm::gemm_dkdv(grad_table, full_span, panel, problem_.head_dim_qk, axis_bias_, q, {});
  }

 private:
  const std::int32_t* get_coordinates(Index axis) const {
    const TensorRef& coordinates = problem_.coordinates;
    return static_cast<const std::int32_t*>(coordinates.data) + axis * coordinates.channel_stride;
  }

  void zero_coordinate_bias() const {
    __builtin_memset(coordinate_bias_[0] - 1, 0,
                     problem_.axis_count * coordinate_bias_.pitch * sizeof(Vector));
  }

  // Calls function(by_coordinate, by_offset) with each entry of coordinate_bias and the
  // corresponding entry in `row` of axis_bias.
  template <class Function>
  AXATTN_INLINE void for_each_entry(Index row, Function function) const {
    // An entry holds the lanes of one query position: a whole vector, or a single lane.
    using Entry = std::conditional_t<Layout::kPositionsPerRow == 1, Vector, T>;
    constexpr int kPositionsPerRow = Layout::kPositionsPerRow;
    const Index axis_length = problem_.max_axis_length;
    const Index query_count =
        min<Index>(kPositionsPerRow, problem_.seqlen_q - row * kPositionsPerRow);
    for (Index axis = 0; axis < problem_.axis_count; ++axis) {
      for (Index query = 0; query < query_count; ++query) {
        const Index query_coordinate = get_coordinates(axis)[row * kPositionsPerRow + query];
        if (query_coordinate < 0) continue;
        auto* const by_coordinate = reinterpret_cast<Entry*>(coordinate_bias_[axis]) + query;
        const Index start = (2 * axis + 1) * axis_length - 1 - query_coordinate;
        auto* const by_offset = reinterpret_cast<Entry*>(axis_bias_[row] + start) + query;
        for (Index coordinate = 0; coordinate < axis_length; ++coordinate) {
          function(by_coordinate[coordinate * kPositionsPerRow],
                   by_offset[coordinate * kPositionsPerRow]);
        }
      }
    }
  }

  const Problem& problem_;
  const Range offsets_;  // the columns of axis_bias, padded to a multiple of kBlockN
  const PackedMatrix<T> decomposed_rel_, axis_bias_, coordinate_bias_;
};

}  // namespace axattn::AXATTN_ISA
