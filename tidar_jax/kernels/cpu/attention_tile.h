// One task of attention: some queries against the keys of one chunk of positions.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <vector>

#include "attention_products.h"

namespace tidar {

constexpr int64_t kChunkSize = 512;  // in positions

// One row's tokens in a pass. They are consecutive in the pass.
struct Segment {
  const int32_t* pages;
  int64_t length;              // of the prefix, which those pages hold
  const bool* attention_mask;  // [width, width], by the tokens' indices in the layout
  const int32_t* position;     // [width], by the same
  int64_t first, tokens;
};

template <typename Cached>
struct Keys {
  const Cached* pool;     // [pages, kPageSize, kv_heads, HeadSize(dim)]
  const Cached* in_pass;  // [tokens, kv_heads, HeadSize(dim)]
};

template <typename Cached>
struct Attention {
  const float* queries;  // [tokens, kv_heads * group, dim]
  Keys<Cached> keys, values;
  const int32_t* index;  // [tokens]: within its segment's layout
  float* result;         // as the queries
  int64_t width, kv_heads, group, dim;
  int64_t window;      // in positions; 0 is none
  const float* sinks;  // null, or for each head the score of one more key, whose value is zero

  int64_t Position(const Segment& segment, int64_t token) const { return segment.position[index[token]]; }

  // The first position that a token attends to.
  int64_t Earliest(const Segment& segment, int64_t token) const {
    return window ? std::max<int64_t>(Position(segment, token) - window + 1, 0) : 0;
  }
};

// One query's softmax over a chunk, before it is normalised.
struct Softmax {
  float top;    // the highest score
  float total;  // of the weights, each of which is exp(score - top)
};

// Some neighbouring KV heads, for some neighbouring tokens. If the tokens are of several segments,
// each one's prefix includes that of the one before.
struct Tile {
  const Segment* segments;  // from the first token's on, or from an earlier one
  int64_t first_head, heads, first_token, tokens, chunk;
  int64_t first_result;  // the first token's place among the results, which are by chunk and token
};

// Reads a tile's keys and then its values, a page at a time, each once for all the queries of its
// head. The queries go by KV head, and then by token.
template <typename Cached>
class TileAttention {
 public:
  // For each query head, writes a softmax and `dim` sums of weighted values. `next` may be null, and
  // is the tile that this thread is likely to run afterwards.
  void Run(const Attention<Cached>& a, const Tile& tile, const Tile* next, Softmax* softmaxes, float* sums) {
    a_ = a, tile_ = tile, next_ = next;
    per_head_ = tile.tokens * a.group, head_size_ = HeadSize<Cached>(a.dim), stride_ = a.kv_heads * head_size_;
    ListSpans();
    const int64_t queries = tile.heads * per_head_, dim = a.dim, spans = spans_.size();
    buffer_.resize(std::max<size_t>(buffer_.size(), (spans + 3 + dim / kPageSize) * queries + dim));
    PerKey *scores = buffer_.data(), *tops = scores + spans * queries, *totals = tops + queries;
    widened_ = totals[queries].floats();
    float* vectors = widened_ + kPageSize * dim;

    const float scale = 1 / std::sqrt(static_cast<float>(dim));
    ForEachQuery(tile.first_token, [&](int64_t q, int64_t head) {
      for (int64_t d = 0; d < dim; d += kLanes) Store(vectors + q * dim + d, Load(a.queries + head * dim + d) * scale);
      tops[q].Fill(-FLT_MAX), totals[q].Fill(0);
    });
    for (int64_t s = 0; s < spans; ++s) Score(s, vectors, scores + s * queries, tops);
    for (int64_t q = 0; q < queries; ++q) tops[q].Fill(tops[q].Reduce([](auto x, auto y) { return Max(x, y); }));

    std::fill_n(vectors, queries * dim, 0.0f);  // now the sums
    for (int64_t s = 0; s < spans; ++s) Mix(s, scores + s * queries, tops, totals, vectors);
    ForEachQuery(tile.first_result, [&](int64_t q, int64_t head) {
      softmaxes[head] = {*tops[q].floats(), totals[q].Reduce([](auto x, auto y) { return x + y; })};
      std::copy_n(vectors + q * dim, dim, sums + head * dim);
    });
  }

 private:
  static constexpr int kParts = kPageSize / kLanesOf<VecF32>;

  // A number for each key of a span.
  struct alignas(64) PerKey {
    VecF32 parts[kParts];

    float* floats() { return reinterpret_cast<float*>(parts); }
    void Fill(float x) { std::fill_n(parts, kParts, x - VecF32{}); }
    template <typename Function>
    float Reduce(const Function& f) {
      const F32x8 v = f(Load(floats()), Load(floats() + kLanes));
      return f(f(f(v[0], v[1]), f(v[2], v[3])), f(f(v[4], v[5]), f(v[6], v[7])));
    }
  };

  // Up to kPageSize keys: a page of the prefix, or some of a segment's tokens.
  struct Span {
    const Segment* segment;          // null for a page
    int64_t first, count;            // of a page's positions, or else of the tokens
    int64_t row;                     // the first key's, in the pool or in the pass
    int64_t first_token, end_token;  // those of the tile's that may attend to it
    bool all_visible;
  };

  struct Token {
    const Segment* segment;
    int64_t earliest;
  };

  // Calls `function` with each query's index in the tile, and in an array of [tokens, heads] in which
  // the tile starts at `first_token`.
  template <typename Function>
  void ForEachQuery(int64_t first_token, const Function& function) const {
    for (int64_t head = tile_.first_head, q = 0; head < tile_.first_head + tile_.heads; ++head) {
      for (int64_t token = first_token; token < first_token + tile_.tokens; ++token) {
        for (int64_t i = 0; i < a_.group; ++i) function(q++, (token * a_.kv_heads + head) * a_.group + i);
      }
    }
  }

  void ListSpans() {
    tokens_.clear(), spans_.clear();
    const Segment* last = tile_.segments;
    int64_t start = INT64_MAX, latest_start = 0;
    for (int64_t token = tile_.first_token; token < tile_.first_token + tile_.tokens; ++token) {
      while (token >= last->first + last->tokens) ++last;
      const int64_t earliest = a_.Earliest(*last, token);
      tokens_.push_back({last, earliest});
      start = std::min(start, earliest), latest_start = std::max(latest_start, earliest);
    }
    start = std::max(start - start % kPageSize, tile_.chunk * kChunkSize);
    const int64_t end = std::min(last->length, (tile_.chunk + 1) * kChunkSize);
    for (int64_t at = start; at < end; at += kPageSize) {
      const bool all_visible = at >= latest_start && at + kPageSize <= tokens_[0].segment->length;
      spans_.push_back({nullptr, at, std::min<int64_t>(kPageSize, end - at),
                        int64_t{last->pages[at / kPageSize]} * kPageSize, 0, tile_.tokens, all_visible});
    }
    for (const Segment* s = tokens_[0].segment; s <= last; ++s) {
      const int64_t end_token = s->first + s->tokens;
      for (int64_t at = s->first; at < end_token; at += kPageSize) {
        const Span span{s, at, std::min<int64_t>(kPageSize, end_token - at), at,
                        std::max<int64_t>(s->first - tile_.first_token, 0),
                        std::min(end_token - tile_.first_token, tile_.tokens), false};
        if (AnyVisible(span)) spans_.push_back(span);
      }
    }
  }

  bool InChunk(const Span& span, int64_t key) const {
    return a_.Position(*span.segment, span.first + key) / kChunkSize == tile_.chunk;
  }

  bool Visible(const Span& span, int64_t token, int64_t key) const {
    const auto [segment, earliest] = tokens_[token];
    if (!span.segment) return span.first + key >= earliest && span.first + key < segment->length;
    const int32_t index = a_.index[tile_.first_token + token], other = a_.index[span.first + key];
    return segment->attention_mask[index * a_.width + other] && segment->position[other] >= earliest &&
           InChunk(span, key);
  }

  bool AnyVisible(const Span& span) const {
    for (int64_t key = 0; key < span.count; ++key) {
      for (int64_t token = span.first_token; token < span.end_token && InChunk(span, key); ++token) {
        if (Visible(span, token, key)) return true;
      }
    }
    return false;
  }

  const Cached* RowsOf(const Keys<Cached>& from, const Span& span) const {
    return (span.segment ? from.in_pass : from.pool) + span.row * stride_ + tile_.first_head * head_size_;
  }

  // For the rows that are read after span `s`'s keys or values.
  Prefetcher PrefetcherAfter(const Keys<Cached>& from, size_t s, int64_t calls) const {
    auto rows = [&](const Cached* first, int64_t count, int64_t heads) {
      return Prefetcher(first, count, heads * head_size_ * sizeof(Cached), stride_ * sizeof(Cached), calls);
    };
    if (s + 1 < spans_.size()) return rows(RowsOf(from, spans_[s + 1]), spans_[s + 1].count, tile_.heads);
    if (&from == &a_.keys) return rows(RowsOf(a_.values, spans_[0]), spans_[0].count, tile_.heads);
    if (!next_ || next_->chunk * kChunkSize >= next_->segments->length) return {};
    const int64_t page = next_->segments->pages[next_->chunk * kChunkSize / kPageSize];
    return rows(a_.keys.pool + page * kPageSize * stride_ + next_->first_head * head_size_, kPageSize, next_->heads);
  }

  // Calls `function(products, rows, first query, queries, prefetcher)` for all of a span's queries.
  template <typename Function>
  void ForEachGroup(const Keys<Cached>& from, size_t s, const Function& function) {
    const Span& span = spans_[s];
    const int64_t queries = (span.end_token - span.first_token) * a_.group;
    const int64_t groups = (queries + kMaxQueries - 1) / kMaxQueries, size = (queries + groups - 1) / groups;
    Prefetcher prefetcher = PrefetcherAfter(from, s, tile_.heads * groups * kPrefetchCalls);
    HeadRows<Cached> rows{RowsOf(from, span), stride_, a_.dim};
    for (int64_t head = 0; head < tile_.heads; ++head, rows.first += head_size_) {
      const int64_t first = head * per_head_ + span.first_token * a_.group;
      auto run = [&](auto products, const auto& source) {
        for (int64_t q = 0; q < queries; q += size) {
          function(products, source, first + q, std::min(size, queries - q), prefetcher);
        }
      };
      if (a_.dim % kLanesOf<VecF32>) {
        run(PageProducts<F32x8, float>(), rows.template Widened<F32x8>(span.count, widened_));
      } else if (groups > 1) {
        run(PageProducts<VecF32, float>(), rows.template Widened<VecF32>(span.count, widened_));
      } else {
        run(PageProducts<VecF32, Cached>(), rows);
      }
    }
  }

  // Writes a span's scores, which are minus infinity for masked keys, and raises `tops` to them.
  void Score(size_t s, const float* queries, PerKey* scores, PerKey* tops) {
    const Span& span = spans_[s];
    ForEachGroup(a_.keys, s, [&](auto products, const auto& keys, int64_t first, int64_t count, auto& prefetcher) {
      products.kScore[count - 1](queries + first * a_.dim, keys, span.count, scores[first].floats(), prefetcher);
    });
    const int64_t all = tile_.heads * per_head_;
    for (int64_t token = 0; !span.all_visible && token < tile_.tokens; ++token) {
      const int64_t keys = token >= span.first_token && token < span.end_token ? span.count : 0;
      uint32_t visible = 0;
      for (int key = 0; key < keys; ++key) visible |= Visible(span, token, key) << key;
      for (int i = 0; i < kParts; ++i) {
        VecU32 bits;
        for (int k = 0; k < kLanesOf<VecF32>; ++k) bits[k] = 1 << (i * kLanesOf<VecF32> + k);
        for (int64_t first = token * a_.group; first < all; first += per_head_) {
          for (int64_t q = first; q < first + a_.group; ++q) {
            scores[q].parts[i] = (bits & visible) != 0 ? scores[q].parts[i] : VecF32{} - INFINITY;
          }
        }
      }
    }
    for (int64_t q = 0; q < all; ++q) {
      for (int i = 0; i < kParts; ++i) tops[q].parts[i] = Max(tops[q].parts[i], scores[q].parts[i]);
    }
  }

  // Adds a span's softmax weights to `totals`, and its weighted values to `sums`. A key's weight goes
  // to the total for its position modulo kPageSize, whether the key is in a page or in the pass.
  void Mix(size_t s, PerKey* scores, const PerKey* tops, PerKey* totals, float* sums) {
    const Span& span = spans_[s];
    const int64_t all = tile_.heads * per_head_;
    const bool is_page = !span.segment;
    PerKey* weights = scores;
    for (int64_t q = 0; q < all; ++q) {
      for (int i = 0; i < kParts; ++i) {
        weights[q].parts[i] = Exp(scores[q].parts[i] - tops[q].parts[i]);
        if (is_page) totals[q].parts[i] += weights[q].parts[i];
      }
    }
    for (int64_t key = 0; !is_page && key < span.count; ++key) {
      const int place = a_.Position(*span.segment, span.first + key) & (kPageSize - 1);
      for (int64_t first = 0; first < all; first += per_head_) {
        for (int64_t q = first + span.first_token * a_.group; q < first + span.end_token * a_.group; ++q) {
          totals[q].floats()[place] += weights[q].floats()[key];
        }
      }
    }
    ForEachGroup(a_.values, s, [&](auto products, const auto& values, int64_t first, int64_t count, auto& prefetcher) {
      products.kAdd[count - 1](weights[first].floats(), values, span.count, sums + first * a_.dim, prefetcher);
    });
  }

  Attention<Cached> a_;
  Tile tile_;
  const Tile* next_;
  int64_t per_head_, head_size_, stride_;
  float* widened_;
  std::vector<Token> tokens_;
  std::vector<Span> spans_;
  std::vector<PerKey> buffer_;
};

}  // namespace tidar
