// AMX's instructions. GCC's own intrinsics do not tell the compiler which memory they read.

/// What `ldtilecfg` reads. A palette of 0 means that the tile registers are not in use.
struct alignas(cache_line) TileConfig {
  uint8_t palette = 0;
  std::array<uint8_t, 15> reserved{};
  std::array<uint16_t, 16> row_bytes{};
  std::array<uint8_t, 16> rows{};
};

TURNOUT_INLINE void ldtilecfg(const TileConfig& config) { asm volatile("ldtilecfg %0" : : "m"(config)); }
TURNOUT_INLINE void sttilecfg(TileConfig& config) { asm volatile("sttilecfg %0" : "=m"(config)); }

template <int Tile>
TURNOUT_INLINE void tilezero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Tile>
TURNOUT_INLINE void tileloadd(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
TURNOUT_INLINE void tilestored(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(Tile) : "memory");
}

/// Sums[m][n] += the sum over k of Left[m][k] . Right[k][n], where each element of those is a pair of bf16.
template <int Sums, int Left, int Right>
TURNOUT_INLINE void tdpbf16ps() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
}
