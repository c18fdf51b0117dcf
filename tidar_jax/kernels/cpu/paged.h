// Attention over a pool of pages. Its reference implementation is kernels/paged.py. Its cost follows
// each row's length, and not the size of the pool.
//
// A token attends to its row's prefix and to some of its segment's tokens, within its window. Each
// chunk of positions gets a softmax of its own, so that threads can share a long text, and these are
// merged in order. Every sum runs in the order of the text, and a masked key or chunk adds exactly 0.
// So a token gets the same bits whatever else is in the step, and wherever it is in a tree of drafts.
#pragma once

#include "attention_tile.h"
#include "scratch.h"
#include "thread_pool.h"

namespace tidar {

// A tile takes as many heads as this allows, since memory is read fastest in long stretches.
constexpr int64_t kTileQueries = 128;

// Whether a segment is the next part of the same prompt, so that one read of the pages serves both.
inline bool Continues(const Segment& segment, const Segment& before) {
  const int64_t pages = (segment.length + kPageSize - 1) / kPageSize;
  return segment.length == before.length + before.tokens &&
         std::equal(segment.pages, segment.pages + pages, before.pages);
}

// Where a token's results for each of its chunks are.
struct ChunkResults {
  int64_t first, stride, count;
};

// Cuts a pass into tiles.
struct Tiling {
  std::vector<Tile> tiles;
  std::vector<ChunkResults> of_token;
  int64_t results = 0, keys_attended = 0;

  // Adds the segments from `first` to `last`, each of which continues the one before.
  template <typename Cached>
  void Add(const Attention<Cached>& a, const Segment* first, const Segment* last, int64_t threads) {
    int64_t start = INT64_MAX, end = last->length;
    for (const Segment* s = first; s <= last; ++s) {
      for (int64_t token = s->first; token < s->first + s->tokens; ++token) {
        start = std::min(start, a.Earliest(*s, token)), end = std::max(end, a.Position(*s, token) + 1);
      }
    }
    auto parts_of = [](int64_t size, int64_t most) { return (size + most - 1) / most; };
    const int64_t tokens = last->first + last->tokens - first->first;
    const int64_t first_chunk = start / kChunkSize, chunks = parts_of(end, kChunkSize) - first_chunk;
    const int64_t token_parts = parts_of(tokens, std::max<int64_t>(kTileQueries / a.group, 1));
    const int64_t most_heads = std::max<int64_t>(kTileQueries / (parts_of(tokens, token_parts) * a.group), 1);
    // Each thread takes as many full chunks as the others. They share the rest by heads, and by tokens
    // too where the heads do not divide evenly.
    const int64_t unshared = (end / kChunkSize - first_chunk) / threads * threads;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      int64_t by_heads = parts_of(a.kv_heads, most_heads), by_tokens = token_parts;
      if (chunk >= unshared) {
        by_heads = std::min(parts_of(by_heads, threads) * threads, a.kv_heads);
        const bool uneven = a.kv_heads % threads && a.kv_heads < 4 * threads;
        if (uneven) by_tokens = std::max(by_tokens, std::min(threads, parts_of(tokens, 4)));
      }
      for (int64_t h = 0; h < by_heads; ++h) {
        const int64_t head = a.kv_heads * h / by_heads, end_head = a.kv_heads * (h + 1) / by_heads;
        for (int64_t t = 0; t < by_tokens; ++t) {
          const int64_t token = tokens * t / by_tokens, end_token = tokens * (t + 1) / by_tokens;
          tiles.push_back({first, head, end_head - head, first->first + token, end_token - token,
                           first_chunk + chunk, results + chunk * tokens + token});
        }
      }
    }
    for (int64_t token = 0; token < tokens; ++token) of_token.push_back({results + token, tokens, chunks});
    results += chunks * tokens, keys_attended += (end - start) * tokens;
  }
};

// Merges one token's chunks, and normalises the result.
template <typename Cached>
void MergeChunks(const Attention<Cached>& a, int64_t token, ChunkResults chunks, const Softmax* softmaxes,
                 const float* sums) {
  const int64_t heads = a.kv_heads * a.group, dim = a.dim;
  for (int64_t first = 0; first < heads; first += kLanesOf<VecF32>) {  // a head in each lane
    const int count = std::min<int64_t>(kLanesOf<VecF32>, heads - first);
    auto place = [&](int64_t chunk) { return (chunks.first + chunk * chunks.stride) * heads + first; };
    auto field = [&](int64_t chunk, float Softmax::*which) {
      VecF32 lanes = {};
      for (int k = 0; k < count; ++k) lanes[k] = softmaxes[place(chunk) + k].*which;
      return lanes;
    };
    VecF32 top = VecF32{} - FLT_MAX, total = {};
    for (int64_t chunk = 0; chunk < chunks.count; ++chunk) top = Max(top, field(chunk, &Softmax::top));
    float* result = a.result + (token * heads + first) * dim;
    std::fill_n(result, count * dim, 0.0f);
    for (int64_t chunk = 0; chunk < chunks.count; ++chunk) {
      const VecF32 weight = Exp(field(chunk, &Softmax::top) - top);
      const float* chunk_sums = sums + place(chunk) * dim;
      total = MultiplyAdd(weight, field(chunk, &Softmax::total), total);
      for (int k = 0; k < count; ++k) {
        for (int64_t i = k * dim; i < (k + 1) * dim; i += kLanes) {
          Store(result + i, MultiplyAdd(weight[k] - F32x8{}, Load(chunk_sums + i), Load(result + i)));
        }
      }
    }
    for (int k = 0; k < count; ++k) {
      const float inverse = 1 / (total[k] + (a.sinks ? std::exp(a.sinks[first + k] - top[k]) : 0));
      for (int64_t i = k * dim; i < (k + 1) * dim; i += kLanes) Store(result + i, Load(result + i) * inverse);
    }
  }
}

template <typename Cached>
void Attend(ThreadPool& pool, const Attention<Cached>& a, const std::vector<Segment>& segments) {
  Tiling tiling;
  for (size_t first = 0, end; first < segments.size(); first = end) {
    for (end = first + 1; end < segments.size() && Continues(segments[end], segments[end - 1]);) ++end;
    tiling.Add(a, &segments[first], &segments[end - 1], pool.threads());
  }
  const int64_t heads = a.kv_heads * a.group, results = tiling.results * heads;
  const auto arrays = Scratch<Tiling>({2 * results, results * a.dim});
  auto* softmaxes = reinterpret_cast<Softmax*>(arrays[0]);
  const std::vector<Tile>& tiles = tiling.tiles;
  // Its multiply-adds count fourfold, since they are slower than those of a product with weights.
  pool.ForEach(tiles.size(), 8 * tiling.keys_attended * heads * a.dim, [&](size_t task) {
    thread_local TileAttention<Cached> attention;
    attention.Run(a, tiles[task], task + 1 < tiles.size() ? &tiles[task + 1] : nullptr, softmaxes, arrays[1]);
  });
  pool.ForEach(tiling.of_token.size(), 4 * results * a.dim, [&](int64_t token) {
    MergeChunks(a, token, tiling.of_token[token], softmaxes, arrays[1]);
  });
}

}  // namespace tidar
