// Derives loop bounds and masks from the span: query i attends to key j if
// -span_left <= j - i <= span_right.
#pragma once

#include "sequence_batch.h"

namespace axattn::AXATTN_ISA {

// The offset from a row to key j is that of the row's first query: j - row * kPositionsPerRow.
template <class Layout>
struct Span {
  using T = typename Layout::T;
  static constexpr int kPositionsPerRow = Layout::kPositionsPerRow;

  Index seqlen_k, span_left, span_right;

  // Returns the keys that any query of `rows` attends to, extended to multiples of kBlockN.
  Range get_key_range(Range rows) const {
    const Index start = max<Index>(0, rows.start * kPositionsPerRow - span_left);
    const Index stop = min(seqlen_k, rows.stop * kPositionsPerRow + span_right);
    return {start & -kBlockN, (stop + kBlockN - 1) & -kBlockN};
  }

  // Returns the keys that every query of `row` attends to.
  Range get_unmasked_key_range(Index row) const {
    return {max<Index>(0, row * kPositionsPerRow + kPositionsPerRow - 1 - span_left),
            min(seqlen_k, row * kPositionsPerRow + span_right + 1)};
  }

  // Returns the lanes of `row` that attend to key j.
  Mask<T> get_lane_mask(Index row, Index j) const {
    const Mask<T> offsets = Int<T>(j - row * kPositionsPerRow) - Layout::get_lane_positions();
    return j < seqlen_k ? (offsets >= Int<T>(-span_left)) & (offsets <= Int<T>(span_right))
                        : Mask<T>{};
  }

  // Returns the offsets from `rows` to the keys that they attend to.
  Range get_offset_range(Range rows) const {
    return {max(-span_left, -(rows.stop - 1) * kPositionsPerRow),
            min(span_right + kPositionsPerRow, seqlen_k - rows.start * kPositionsPerRow)};
  }

  // Returns the subrange of `rows` that attends to a key in [j, j + kBlockN).
  Range get_rows_for_keys(Range rows, Index j) const {
    return {max(rows.start, get_row(j - span_right)),
            min(rows.stop, get_row(j + kBlockN - 1 + span_left) + 1)};
  }

  // Returns the subrange of `rows` that has a key at an offset in [offset, offset + kBlockN).
  Range get_rows_for_offsets(Range rows, Index offset) const {
    return {max(rows.start, -get_row(offset + kBlockN - 1)),
            min(rows.stop, get_row(seqlen_k - 1 - offset) + 1)};
  }

 private:
  // The shift rounds a negative position down, which a division would not.
  static Index get_row(Index position) { return position >> __builtin_ctz(kPositionsPerRow); }
};

}  // namespace axattn::AXATTN_ISA
