#include "turnout/cache.h"

#include "base/calls/cache.h"
#include "ops/cache/checks.h"
#include "ops/cache/internal.h"
#include "ops/norm/internal.h"
#include "ops/plan.h"

namespace turnout {
namespace {

/// Checks the first input of a write.
Anchor anchor_of(const char* function, const char* name, const TensorView& view,
                 std::initializer_list<Extent> shape) {
  Argument(function, name, view).dtype({DType::bf16, DType::fp16}).shape(shape);
  return {function, name, view};
}

/// A write with no parts yet.
CacheWrite write_of(const Anchor& anchor, const CacheShape& cache, int heads, const TensorView& slots) {
  const int64_t tokens = anchor.view.shape[0];
  check_range(anchor.function, "tokens", tokens, 0, max_query_rows / heads);
  anchor.argument("slots", slots).dtype({DType::int32, DType::int64}).shape({tokens});
  CacheWrite call;
  call.dtype = anchor.view.dtype;
  call.fp8 = fp8_dtype_of(cache.format);
  call.tokens = static_cast<int>(tokens);
  call.pages = cache.pages;
  call.page_size = cache.page_size;
  call.slots = {slots.data, slots.dtype, 0, slots.strides[0]};
  return call;
}

CachePart part_of(const Argument& input, const PagedRows& to, CacheConversion conversion,
                  const CacheScale& scale = {}, const KeyScales& row_scales = {}) {
  const TensorView& view = input.view();
  const int heads = view.rank == 3 ? static_cast<int>(view.shape[1]) : 1;
  return {head_rows(input), to,   static_cast<int>(view.shape[view.rank - 1]), conversion, scale,
          row_scales,       heads};
}

CacheConversion conversion_of(const CacheShape& cache) {
  return cache.format == CacheFormat::plain ? CacheConversion::none : CacheConversion::given_scale;
}

CacheWrite kv_write(const char* function, const TensorView& k, const TensorView& v, const TensorView& k_cache,
                    const TensorView& v_cache, const TensorView& slots,
                    const std::optional<TensorView>& k_scale, const std::optional<TensorView>& v_scale) {
  const Anchor anchor = anchor_of(function, "k", k, {"tokens", "kv_heads", "key_dim"});
  const KvCache cache = kv_cache_of(anchor, k.shape[2], k_cache, v_cache, k_scale, v_scale);
  CacheWrite call = write_of(anchor, cache, cache.heads, slots);
  call.parts[0] = part_of(anchor.argument("k", k).shape({call.tokens, cache.heads, cache.key_dim}),
                          cache.keys, conversion_of(cache), cache.key_scale);
  call.parts[1] =
      part_of(anchor.argument("v", v).dtype({k.dtype}).shape({call.tokens, cache.heads, cache.value_dim}),
              cache.values, conversion_of(cache), cache.value_scale);
  anchor.argument("k_cache", k_cache).writable();
  anchor.argument("v_cache", v_cache).writable();
  check_apart(function, {{"k_cache", k_cache}, {"v_cache", v_cache}},
              {{"k", k}, {"v", v}, {"slots", slots}, {"k_scale", k_scale}, {"v_scale", v_scale}});
  return call;
}

/// Makes the first part's row into its quantised values and those that stay in bf16.
void split_e8m0_row(CacheWrite& call) {
  CachePart& codes = call.parts[0];
  CachePart& rest = call.parts[1] = codes;
  codes.dim = E8m0Row::codes;
  codes.conversion = CacheConversion::e8m0_scales;
  rest.dim -= E8m0Row::codes;
  rest.conversion = CacheConversion::to_bf16;
  if (call.tokens > 0) rest.from.data += E8m0Row::codes * size_of(call.dtype);
  if (call.pages > 0) rest.to.data += E8m0Row::codes;
}

CacheWrite mla_write(const char* function, const TensorView& latent, const TensorView& rope,
                     const TensorView& view, const TensorView& slots,
                     const std::optional<TensorView>& cache_scale) {
  const Anchor anchor = anchor_of(function, "latent", latent, {"tokens", "latent"});
  const Argument rope_rows =
      anchor.argument("rope", rope).dtype({latent.dtype}).shape({latent.shape[0], "rope"});
  const MlaCache cache = mla_cache_of(anchor, latent.shape[1], latent.shape[1] + rope.shape[1],
                                      "the width of latent and rope together", view, cache_scale);
  CacheWrite call = write_of(anchor, cache, 1, slots);
  const bool grouped = cache.format == CacheFormat::e4m3_groups;
  call.parts[0] = part_of(anchor.argument("latent", latent), cache.rows,
                          grouped ? CacheConversion::group_scales : conversion_of(cache), cache.scale);
  call.parts[1] =
      part_of(rope_rows, cache.rows, grouped ? CacheConversion::to_bf16 : conversion_of(cache), cache.scale);
  if (cache.pages > 0) {
    call.parts[1].to.data += grouped ? GroupedRow::rope_offset : latent.shape[1] * size_of(view.dtype);
  }
  if (cache.format == CacheFormat::e4m3_e8m0) split_e8m0_row(call);
  anchor.argument("cache", view).writable();
  check_apart(function, {{"cache", view}},
              {{"latent", latent}, {"rope", rope}, {"slots", slots}, {"cache_scale", cache_scale}});
  return call;
}

CacheWrite index_write(const char* function, const TensorView& keys, const IndexCache& views,
                       const TensorView& slots, bool round_scales) {
  const Anchor anchor = anchor_of(function, "keys", keys, {"tokens", "dim"});
  const KeyCache cache = key_cache_of(anchor, keys.shape[1], views);
  CacheWrite call = write_of(anchor, cache, 1, slots);
  CacheConversion conversion = CacheConversion::none;
  if (views.scales) {
    anchor.argument("scales", *views.scales).writable();
    conversion = round_scales ? CacheConversion::row_scale_pow2 : CacheConversion::row_scale;
  } else if (round_scales) {
    fail(function, "round_scales was set with a cache of ", name_of(views.keys.dtype),
         "; expected an FP8 cache, since no other has scales.");
  }
  call.parts[0] = part_of(anchor.argument("keys", keys), cache.keys, conversion, {}, cache.scales);
  anchor.argument("cache", views.keys).writable();
  check_apart(function, {{"cache", views.keys}, {"scales", views.scales}},
              {{"keys", keys}, {"slots", slots}});
  return call;
}

Rotation rotation_of(const Anchor& anchor, const Rope& rope, int64_t head_dim) {
  const int64_t tokens = anchor.view.shape[0];
  const Argument table = anchor.argument("cos_sin", rope.cos_sin).floating();
  table.shape({rope.positions ? Extent("positions") : Extent(tokens), "rotary_dim"});
  const int64_t dim = rope.cos_sin.shape[1];
  if (dim < 16 || dim > head_dim || dim % 16 != 0) {
    fail(anchor.function, "rotary_dim, the last size of cos_sin, is ", dim,
         "; expected a multiple of 16 from 16 to the ", head_dim, " channels of a head.");
  }
  check_range(anchor.function, "the number of rows of cos_sin", rope.cos_sin.shape[0], 0, max_positions);
  Rotation rotation{table.vector_rows().array(),
                    static_cast<int>(rope.cos_sin.shape[0]),
                    static_cast<int>(dim),
                    {},
                    rope.interleaved};
  if (const std::optional<TensorView>& positions = rope.positions) {
    anchor.argument("positions", *positions).dtype({DType::int32, DType::int64}).shape({tokens});
    rotation.positions = {positions->data, positions->dtype, 0, positions->strides[0]};
  }
  return rotation;
}

/// Adds the rotation of the queries, and of part `keys`. The caller says where the queries go.
void add_rope(CacheWrite& call, const Anchor& queries, int keys, const Rope& rope, float epsilon) {
  call.rotation = rotation_of(queries, rope, queries.view.shape[2]);
  call.epsilon = epsilon;
  call.parts[2] = part_of(queries.argument(queries.name, queries.view), {}, CacheConversion::none);
  call.parts[2].by_token = call.parts[2].rotates = call.parts[keys].rotates = true;
}

void run(CacheWrite call, Device device, Stream stream) {
  if (call.tokens == 0) return;
  call.stream = stream;
  run_on(device, cpu::write_cache, TURNOUT_RUN(gpu::write_cache), call);
}

void run_reference(const char* function, const CacheWrite& call, const TensorView& slots) {
  Argument(function, "slots", slots).on(Device::cpu(), "the reference");
  reference::write_cache(call);
}

}  // namespace

void write_kv_cache(const TensorView& k, const TensorView& v, const TensorView& k_cache,
                    const TensorView& v_cache, const TensorView& slots,
                    const std::optional<TensorView>& k_scale, const std::optional<TensorView>& v_scale,
                    Stream stream) {
  run(kv_write("write_kv_cache", k, v, k_cache, v_cache, slots, k_scale, v_scale), k.device, stream);
}

void write_mla_cache(const TensorView& latent, const TensorView& rope, const TensorView& cache,
                     const TensorView& slots, const std::optional<TensorView>& cache_scale, Stream stream) {
  run(mla_write("write_mla_cache", latent, rope, cache, slots, cache_scale), latent.device, stream);
}

CacheWrite rope_kv_write(const Anchor& queries, const NewTokens& tokens, const TensorView& k_cache,
                         const TensorView& v_cache, const AttentionOptions& options) {
  const TensorView& q = queries.view;
  queries.argument("k", tokens.k).dtype({q.dtype}).shape({q.shape[0], k_cache.shape[2], q.shape[2]});
  CacheWrite call = kv_write(queries.function, tokens.k, tokens.v, k_cache, v_cache, tokens.slots,
                             options.k_scale, options.v_scale);
  add_rope(call, queries, 0, tokens.rope, tokens.epsilon);
  if (tokens.k_norm)
    call.parts[0].norm = norm_weights(queries, "k_norm", *tokens.k_norm, q.shape[2], tokens.epsilon);
  if (tokens.q_norm)
    call.parts[2].norm = norm_weights(queries, "q_norm", *tokens.q_norm, q.shape[2], tokens.epsilon);
  return call;
}

CacheWrite rope_mla_write(const Anchor& queries, const TensorView& latent, const TensorView& rope,
                          const TensorView& cache, const TensorView& slots, const Rope& rotation,
                          const RopeWriteMlaOptions& options) {
  CacheWrite call = mla_write(queries.function, latent, rope, cache, slots, options.cache_scale);
  Argument(queries.function, queries.name, queries.view)
      .dtype({latent.dtype})
      .shape({latent.shape[0], "heads", rope.shape[1]})
      .on(latent.device, "latent");
  check_query_rows(queries);
  add_rope(call, queries, 1, rotation, options.epsilon);
  if (options.norm)
    call.parts[0].norm = norm_weights(queries, "norm", *options.norm, latent.shape[1], options.epsilon);
  return call;
}

void rope_write_mla(const TensorView& q_rope, const TensorView& latent, const TensorView& rope,
                    const TensorView& cache, const TensorView& slots, const Rope& rotation,
                    const TensorView& out, const RopeWriteMlaOptions& options, Stream stream) {
  constexpr const char* function = "rope_write_mla";
  const Anchor queries{function, "q_rope", q_rope};
  CacheWrite call = rope_mla_write(queries, latent, rope, cache, slots, rotation, options);
  const HeadRows rotated = head_rows(queries.argument("out", out)
                                         .dtype({latent.dtype})
                                         .shape({q_rope.shape[0], q_rope.shape[1], q_rope.shape[2]})
                                         .writable());
  call.parts[2].to = {rotated.data, 0, rotated.token_stride, rotated.head_stride};
  check_apart(function, {{"out", out}, {"cache", cache}},
              {{"q_rope", q_rope},
               {"latent", latent},
               {"rope", rope},
               {"slots", slots},
               {"cos_sin", rotation.cos_sin},
               {"positions", rotation.positions},
               {"norm", options.norm},
               {"cache_scale", options.cache_scale}});
  run(call, latent.device, stream);
}

void write_index_cache(const TensorView& keys, const IndexCache& cache, const TensorView& slots,
                       bool round_scales, Stream stream) {
  run(index_write("write_index_cache", keys, cache, slots, round_scales), keys.device, stream);
}

void reference_write_kv_cache(const TensorView& k, const TensorView& v, const TensorView& k_cache,
                              const TensorView& v_cache, const TensorView& slots,
                              const std::optional<TensorView>& k_scale,
                              const std::optional<TensorView>& v_scale) {
  constexpr const char* function = "reference_write_kv_cache";
  run_reference(function, kv_write(function, k, v, k_cache, v_cache, slots, k_scale, v_scale), slots);
}

void reference_write_mla_cache(const TensorView& latent, const TensorView& rope, const TensorView& cache,
                               const TensorView& slots, const std::optional<TensorView>& cache_scale) {
  constexpr const char* function = "reference_write_mla_cache";
  run_reference(function, mla_write(function, latent, rope, cache, slots, cache_scale), slots);
}

void reference_write_index_cache(const TensorView& keys, const IndexCache& cache, const TensorView& slots,
                                 bool round_scales) {
  constexpr const char* function = "reference_write_index_cache";
  run_reference(function, index_write(function, keys, cache, slots, round_scales), slots);
}

}  // namespace turnout
