// Usage: flag-properties SEED ROUNDS. Prints how many command lines were accepted.
// Whatever the command line, it is either refused with a message or makes a consistent problem; and neither
// the order of different flags nor repeating them all changes that problem.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <map>
#include <sstream>

#include "driver/errors.h"
#include "driver/random.h"
#include "driver/sample.h"

using namespace fmha::driver;
using Words = std::vector<std::string>;

namespace {

const Words kPlain = {"1", "2", "3", "4", "8", "16", "64", "100"};
const Words kAwkward = {"", " ", "0", "-0", "-1", "+1", "1 ", " 1", "1.5", "1e3", "0x10", "1e39", "1e-46",
                        "nan", "inf", "-inf", "none", "2147483647", "2147483648", "-2147483649", "16777216",
                        "16777217", "4096", "65536", "18446744073709551616", ",", "1,", ",1", "0,0", "5,none",
                        "none,none", "3,0,7", "16777216,1", "2147483647,2147483647", "%s%n", "-b", "\xff"};

std::string random_value(Random& random) {
  const int kind = int(random.below(16));
  if (kind < 12) return kPlain[random.below(kPlain.size())];
  if (kind < 15) return kAwkward[random.below(kAwkward.size())];
  std::string bytes(random.below(40), ' ');
  for (char& c : bytes) c = char(1 + random.below(255));
  return bytes;
}

Words joined(const std::vector<Words>& flags) {
  Words words;
  for (const Words& flag : flags) words.insert(words.end(), flag.begin(), flag.end());
  return words;
}

void require(bool holds, const char* property, const Words& words) {
  if (holds) return;
  std::printf("Broken: %s\n", property);
  for (const std::string& word : words) std::printf("'%s' ", word.c_str());
  std::exit(1);
}

void require_consistent(const Problem& p, const Words& words) {
  require(p.b > 0 && p.h > 0 && p.d > 0 && p.dv > 0 && p.h % p.kv_heads == 0, "sizes are positive", words);
  require(p.q_lens.size() == size_t(p.b) && p.kv_lens.size() == size_t(p.b), "one length a sequence", words);
  for (int b = 0; b < p.b; ++b) {
    require(p.q_lens[b] >= 0 && p.q_lens[b] <= p.s_q, "query lengths are in range", words);
    require(p.kv_lens[b] >= 0 && p.kv_lens[b] <= p.s_kv, "key lengths are in range", words);
  }
  require(p.layout != Layout::kPackedQkv || p.q_lens == p.kv_lens, "packed QKV has equal lengths", words);
  require(std::isfinite(p.scale) && std::isfinite(p.epsilon) && p.epsilon >= 0, "numbers are finite", words);
  if (p.query_rows() > 20000) return;
  const std::vector<RowGroup> groups = sample_rows(p);
  require(groups.empty() == (p.query_rows() == 0), "some row is checked", words);
  for (const RowGroup& group : groups) {
    require(group.h < p.h && group.rows.front() >= 0 && group.rows.back() < p.q_lens.at(group.b),
            "sampled rows exist", words);
  }
}

// "refused", or the problem as text.
std::string outcome(Program program, const Words& words) {
  try {
    const Problem p = make_problem(parse_flags(program, words));
    require_consistent(p, words);
    std::ostringstream text;
    for (const int n :
         {p.b, p.h, p.kv_heads, p.d, p.dv, p.s_q, p.s_kv, p.q_lens.back(), p.kv_lens.back(), int(p.layout),
          p.precision, p.out_precision, int(p.causal), p.window.left.value_or(-1),
          p.window.right.value_or(-1), p.chunk_size.value_or(-1), int(p.slopes.size())}) {
      text << n << ' ';
    }
    text << p.scale << ' ' << p.out_scale << ' ' << p.epsilon;
    return text.str();
  } catch (const UsageError& error) {
    require(*error.what(), "a refusal has a message", words);
  } catch (const Unsupported& error) {
    require(*error.what(), "a refusal has a message", words);
  }
  return "refused";
}

// Flags that set the same thing, among which the last wins.
std::string setting_of(const std::string& flag) {
  const std::map<std::string, Words> settings = {
      {"type", {"-fp16", "-fp16-fp32", "-bf16", "-int8", "-e4m3", "-e4m3-fp16", "-e4m3-fp32", "-x-fp32"}},
      {"output", {"-fp16-output", "-bf16-output"}},
      {"layout", {"-contiguous-q-kv", "-separate-q-k-v", "-paged-kv"}},
      {"kv heads", {"-mqa", "-gqa", "-multi-query-attention", "-grouped-query-attention"}}};
  for (const auto& [setting, flags] : settings) {
    if (std::count(flags.begin(), flags.end(), flag)) return setting;
  }
  return flag;
}

bool try_one(Random& random) {
  const Program program = random.below(4) ? kFmha : kFmhca;
  const auto known = list_flags(program);
  std::map<std::string, Words> by_setting{{"-b", {"-b", "3"}}};
  for (int64_t n = random.below(9); n > 0; --n) {
    const auto& [name, takes_value] = known[random.below(known.size())];
    by_setting[setting_of(name)] = takes_value ? Words{name, random_value(random)} : Words{name};
  }
  std::vector<Words> flags;
  for (const auto& entry : by_setting) flags.push_back(entry.second);
  Words words = joined(flags);
  const std::string expected = outcome(program, words);

  for (size_t n = flags.size(); n > 1; --n) std::swap(flags[n - 1], flags[random.below(n)]);
  require(outcome(program, joined(flags)) == expected, "order does not matter", joined(flags));
  require(outcome(program, joined({words, words})) == expected, "repeats do not matter", words);

  words.erase(words.begin() + random.below(words.size()));
  outcome(program, words);
  words.insert(words.begin() + random.below(words.size() + 1), random_value(random));
  outcome(program, words);
  return expected != "refused";
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  Random random{std::stoull(argv[1])};
  int accepted = 0;
  for (int round = std::stoi(argv[2]); round > 0; --round) accepted += try_one(random);
  std::printf("%d\n", accepted);
}
