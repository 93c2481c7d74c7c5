// How attention and the indexer gather a tile's operands: keys from a paged cache, and queries.
#pragma once

#include <algorithm>
#include <array>

#include "base/paged.h"
#include "cpu/simd/tile_ops.h"

namespace turnout::cpu {

inline constexpr int max_tile_keys = 64;

/// Keys that are in the cache, in order of position.
struct KeyTile {
  int count = 0;
  std::array<int, max_tile_keys> positions;
  std::array<int, max_tile_keys> pages;
  std::array<int, max_tile_keys> offsets;
  /// Where head 0 of each key starts in each cache.
  std::array<const uint8_t*, max_tile_keys> keys;
  std::array<const uint8_t*, max_tile_keys> values;

  /// How many lie before `position`.
  [[nodiscard]] int before(int position) const {
    return static_cast<int>(std::lower_bound(positions.begin(), positions.begin() + count, position) -
                            positions.begin());
  }
};

/// The keys of a range, a tile at a time, and one tile ahead so that it can be prefetched.
class KeyTileIterator {
 public:
  struct Cache {
    PagedRows keys;
    PagedRows values;
    int pages;
    int page_size;
  };

  /// If `sparse`, the table holds a slot for each position, and not a page for each `page_size`.
  KeyTileIterator(const Cache& cache, const int32_t* table, bool sparse, KeyRange range, int tile_keys)
      : cache_(cache), table_(table), sparse_(sparse), range_(range), tile_keys_(tile_keys) {
    fill(tiles_[1]);
  }

  /// Moves to the next tile, if there is one.
  bool advance() {
    fill(tiles_[current_]);
    current_ ^= 1;
    return tile().count > 0;
  }

  [[nodiscard]] const KeyTile& tile() const { return tiles_[current_]; }
  [[nodiscard]] const KeyTile& next() const { return tiles_[current_ ^ 1]; }

 private:
  void fill(KeyTile& tile) {
    const Cache cache = cache_;
    int count = 0;
    int position = range_.begin;
    while (position < range_.end && count < tile_keys_) {
      const int slot = sparse_ ? table_[position] : position;
      const int page = slot < 0 ? -1 : (sparse_ ? slot / cache.page_size : table_[slot / cache.page_size]);
      const int offset = slot % cache.page_size;
      const int run =
          sparse_ ? 1 : std::min({cache.page_size - offset, range_.end - position, tile_keys_ - count});
      for (int i = 0; i < run && page >= 0 && page < cache.pages; ++i, ++count) {
        tile.positions[count] = position + i;
        tile.pages[count] = page;
        tile.offsets[count] = offset + i;
        tile.keys[count] = cache.keys.row(page, offset + i);
        tile.values[count] = cache.values.row(page, offset + i);
      }
      position += run;
    }
    range_.begin = position;
    tile.count = count;
  }

  Cache cache_;
  const int32_t* table_;
  bool sparse_;
  KeyRange range_;
  int tile_keys_;
  std::array<KeyTile, 2> tiles_;
  int current_ = 0;
};

/// Stores a query as row `row` of `QkGemm::queries`, times `scale`.
inline void store_query(const float* values, int dim, float scale, int row, int width, int lanes,
                        float* queries) {
  if (width < lanes) {
    float* to = queries + row * padded_stride(dim);
    for (int i = 0; i < round_up(dim, block_columns); ++i) to[i] = scale * values[i];
  } else {
    for (int i = 0; i < dim; ++i) queries[i * width + row] = scale * values[i];
  }
}

}  // namespace turnout::cpu
