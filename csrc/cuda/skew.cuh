// Matrix multiplications with the relative tables.
//
// A product with a table is indexed by (position, relative offset), and a score tile by (query,
// key). The conversion between the two is the skew. It takes a store to shared memory and a load
// from a shifted address.
//
// A score tile has 63 relative offsets. A table's band is its rows at those offsets, padded to
// eight fragments: query i and key j of the tile use band row j - i + 31. A row group of eight
// queries, or keys, overlaps five of the fragments, and the outer two only in complementary
// triangles. So a skewed tile has 40 columns, or 32 if the last eight wrap around to the first.
#pragma once

#include "gemm.cuh"

namespace axattn::cuda {

// [64 relative offsets, kChannelsPerChunk]
template <class T>
using TableBand = SmemTile<T, 2 * kTileSize>;

// An element of a skewed tile: `row` is within the row group, and `column` counts band rows from
// the row group's first fragment.
struct TileCoord {
  int row_group, row, column;
};

// The rows of a skewed tile are queries for rel_q and rel_v, and keys for rel_k. Both policies have
// these functions:
//   get_first_fragment  returns the first fragment of the band that a row group overlaps.
//   get_first_column    returns the column of a row's first offset. In a wrapped tile, the columns
//                       before it hold the row's last offsets.
//   get_coord           maps one of this lane's scores to the skewed tile. The score is given by
//                       its group of queries, and by which of the lane's eight keys it has.
//   can_wrap            tells whether the column of such a score can exceed 31.
//   get_smem_index      returns the element index of a coordinate in a wrapped tile.
struct SkewByQuery {
  static AXATTN_DEVICE int get_first_fragment(int row_group) { return 3 - row_group; }
  static AXATTN_DEVICE int get_first_column(int row) { return 7 - row; }
  static AXATTN_DEVICE TileCoord get_coord(int query_group, int lane_key) {
    return {query_group, get_lane_row(),
            get_lane() % 4 * 8 + lane_key + get_first_column(get_lane_row())};
  }
  static AXATTN_DEVICE bool can_wrap(int) { return true; }
  static AXATTN_DEVICE int get_smem_index(TileCoord coord) {
    return (4 * coord.row_group + (coord.column >> 3)) * kFragmentPitch + 8 * coord.row +
           (coord.column & 7);
  }
};

struct SkewByKey {
  static AXATTN_DEVICE int get_first_fragment(int row_group) { return row_group; }
  static AXATTN_DEVICE int get_first_column(int row) { return row; }
  static AXATTN_DEVICE TileCoord get_coord(int query_group, int lane_key) {
    return {get_lane() % 4, lane_key, lane_key + 31 - 8 * query_group - get_lane_row()};
  }
  static AXATTN_DEVICE bool can_wrap(int query_group) { return query_group == 0; }
  static AXATTN_DEVICE int get_smem_index(TileCoord coord) {
    return 336 * coord.row_group + 40 * coord.row + coord.column;
  }
};

// Row groups 2 * m and 2 * m + 1 together overlap six fragments of the band. Returns the first.
template <class Skew>
AXATTN_DEVICE int get_first_mma_fragment(int m) {
  return min(Skew::get_first_fragment(2 * m), Skew::get_first_fragment(2 * m + 1));
}

// A float32 skewed tile in shared memory, [4 row groups, 8 rows, 40 columns]. It converts products
// from (position, relative offset) to (query, key).
class alignas(16) SkewBuffer {
 public:
  // Computes term = get_initial(position) + input[position] . band[offset] for each entry of
  // `scores`, and calls update(score, term). The position is the query or the key, as Skew selects.
  template <class Skew, class T, int kChunks, class GetInitial, class Update>
  AXATTN_DEVICE void apply_relative_term(ScoreTile& scores, SmemTile<T> (&input)[kChunks],
                                         TableBand<T>* band, GetInitial get_initial,
                                         Update update) {
    // These are [32 positions, 8 channels] and [64 offsets, 8 channels] for each chunk.
    FragmentX4<T> input_regs[kChunks], band_regs[kChunks][2];
    AXATTN_UNROLLED_FOR(chunk, kChunks) {
      input_regs[chunk] = input[chunk].template load<NaturalOrder>();
      AXATTN_UNROLLED_FOR(band_half, 2) {
        band_regs[chunk][band_half] =
            band[chunk].template load<NaturalOrder>(kTileSize * band_half);
      }
    }
    const int row = get_lane_row();
    AXATTN_UNROLLED_FOR(m, 2) {
      AXATTN_UNROLLED_FOR(step, 6) {
        const int fragment = get_first_mma_fragment<Skew>(m) + step;
        MmaAccumulator acc;  // [16 positions, 8 offsets]
        AXATTN_UNROLLED_FOR(half, 2) AXATTN_UNROLLED_FOR(element, 2) {
          acc.at(half, element) = get_initial(16 * m + 8 * half + row);
        }
        acc.accumulate<kChunks>(
            [&](int half, int chunk) { return input_regs[chunk].fragments[2 * m + half]; },
            [&](int chunk) { return band_regs[chunk][fragment / 4].fragments[fragment % 4]; });
        AXATTN_UNROLLED_FOR(half, 2) {
          const int row_group = 2 * m + half;
          const int column = 8 * (fragment - Skew::get_first_fragment(row_group));
          if (column < 0 || column > 32) continue;
          float& dst = at({row_group, row, column + get_lane_column(0)});
          reinterpret_cast<Packed2<float>&>(dst) = {acc.at(half, 0), acc.at(half, 1)};
        }
      }
    }
    __syncwarp();
    scores.for_each([&](int row_group, int key_group, int element, float& score) {
      update(score, at(Skew::get_coord(row_group, 2 * key_group + element)));
    });
    __syncwarp();
  }

  AXATTN_DEVICE float& at(TileCoord coord) {
    return data_[kRowGroupPitch * coord.row_group + 40 * coord.row + coord.column];
  }

 private:
  static constexpr int kRowGroupPitch = 328;
  float data_[4 * kRowGroupPitch];
};

// p or ds as a wrapped skewed tile in shared memory, [4 row groups, 8 rows, 32 columns]. As an MMA
// operand it stands for the matrix `skewed`, [32 positions, 64 offsets].
template <class Skew, class T>
class alignas(16) SkewedOperand {
 public:
  AXATTN_DEVICE void store(const ScoreOperand<T>& operand) {
    AXATTN_UNROLLED_FOR(query_group, 4) AXATTN_UNROLLED_FOR(lane_key, 8) {
      TileCoord coord = Skew::get_coord(query_group, lane_key);
      if (Skew::can_wrap(query_group)) coord.column &= 31;
      data_[Skew::get_smem_index(coord)] =
          operand.fragments[query_group][lane_key / 2].get_element(lane_key % 2);
    }
  }

  // Computes acc += skewed @ band. acc: [32 positions, 8 * kChunks].
  template <int kChunks>
  AXATTN_DEVICE void accumulate_relative(AccumulatorTile<kChunks>& acc, TableBand<T>* band) {
    FragmentX4<T> wrapped[4];  // [8 positions, 32 columns] for each row group
    AXATTN_UNROLLED_FOR(row_group, 4) wrapped[row_group] = load_row_group<false>(row_group);
    AXATTN_UNROLLED_FOR(chunk, kChunks) {
      FragmentX4<T> band_regs[2];  // [8 channels, 64 offsets]
      AXATTN_UNROLLED_FOR(band_half, 2) {
        band_regs[band_half] = band[chunk].template load<NaturalOrder, true>(kTileSize * band_half);
      }
      AXATTN_UNROLLED_FOR(m, 2) {
        const int first = get_first_mma_fragment<Skew>(m);
        acc.mma[m][chunk].template accumulate<6>(
            [&](int half, int step) {
              return unwrap_fragment<false>(wrapped, 2 * m + half, first + step);
            },
            [&](int step) { return band_regs[(first + step) / 4].fragments[(first + step) % 4]; });
      }
    }
  }

  // Computes grad_band += skewed^T @ input. grad_band: [64 offsets, 8], input: [32 positions, 8].
  AXATTN_DEVICE void accumulate_table_grad(MmaAccumulator (&grad_band)[4], SmemTile<T>& input) {
    const FragmentX4<T> input_regs = input.template load<NaturalOrder, true>();  // [8, 32]
    FragmentX4<T> wrapped[4];  // [32 columns, 8 positions] for each row group
    AXATTN_UNROLLED_FOR(row_group, 4) wrapped[row_group] = load_row_group<true>(row_group);
    AXATTN_UNROLLED_FOR(m, 2) AXATTN_UNROLLED_FOR(fragment_pair, 3) {
      const int fragment = get_first_mma_fragment<Skew>(m) + 2 * fragment_pair;
      grad_band[fragment / 2].accumulate<2>(
          [&](int half, int step) {
            return unwrap_fragment<true>(wrapped, 2 * m + step, fragment + half);
          },
          [&](int step) { return input_regs.fragments[2 * m + step]; });
    }
  }

 private:
  template <bool kTransposed>
  AXATTN_DEVICE FragmentX4<T> load_row_group(int row_group) {
    return load_fragments<kTransposed, T>([&](int fragment, int row) {
      return data_ + Skew::get_smem_index({row_group, row, 8 * fragment});
    });
  }

  // Returns the fragment of `skewed` at a row group and a fragment of the band. The first and the
  // fifth fragment that the row group overlaps are the two triangles of its wrapped fragment 0.
  template <bool kTransposed>
  static AXATTN_DEVICE Packed2<T> unwrap_fragment(const FragmentX4<T> (&wrapped)[4], int row_group,
                                                  int band_fragment) {
    const int index = band_fragment - Skew::get_first_fragment(row_group);
    if (index < 0 || index > 4) return {};
    if (index % 4) return wrapped[row_group].fragments[index];
    auto is_in_triangle = [&](int element) {
      const int row = kTransposed ? get_lane_column(element) : get_lane_row();
      const int column = kTransposed ? get_lane_row() : get_lane_column(element);
      return (column < Skew::get_first_column(row)) == (index == 4);
    };
    return wrapped[row_group].fragments[0].mask_elements(is_in_triangle(0), is_in_triangle(1));
  }

  T data_[4 * 336];
};

}  // namespace axattn::cuda
