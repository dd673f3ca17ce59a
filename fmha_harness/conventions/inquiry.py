"""What is known of a function so far, and the means to learn more."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from fmha_harness.attention.parts import Setting
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import query_length
from fmha_harness.conventions.bench import Bench, CallResult
from fmha_harness.conventions.draft import Convention, Draft
from fmha_harness.conventions.first_call import PLAIN
from fmha_harness.conventions.roles import Slot, role_of


def lengths(queries: int, keys: int) -> Setting:
    return {"seq_len": keys, "min_seq_len": keys, "seq_len_q": None if queries == keys else queries}


def ragged(*members: tuple[int, int]) -> Setting:
    q_lens, kv_lens = zip(*members, strict=True)
    return lengths(max(q_lens), max(kv_lens)) | {"batch": len(members), "q_lens": q_lens, "kv_lens": kv_lens}


@dataclass
class Inquiry:
    bench: Bench
    draft: Draft
    plain: FmhaArgs
    """A case that the function takes, with as little turned on as it allows."""
    examples: dict[str, Setting] = field(default_factory=dict)
    """For each of the contract's parameters that the wrapper takes, a setting that turns it on."""

    @property
    def queries(self) -> int:
        return query_length(self.plain)

    @property
    def keys(self) -> int:
        return self.plain.seq_len

    def case(self, setting: Setting) -> FmhaArgs:
        return self.plain._replace(**setting)

    def try_call(self, setting: Setting, supposing: Convention | None = None, **how: Any) -> CallResult:
        draft = self.draft if supposing is None else self.draft.knowing("supposed", supposing)
        return self.bench.try_call(draft, self.case(setting), **how)

    def learn(self, topic: str, convention: Convention) -> None:
        self.draft = self.draft.knowing(topic, convention)

    def grouped(self, group: int) -> Setting:
        kv_heads = self.plain.num_kv_heads or self.plain.num_head
        return {"num_head": kv_heads * group, "num_kv_heads": kv_heads}

    def unexplained(self, role: str | None) -> list[Slot]:
        """The parameters in this role that no feature has taken."""
        explained = {
            name for topic, f in self.draft.conventions.items() if topic != PLAIN for name in f.passes
        }
        explained.update(self.draft.tensors)
        return [slot for slot in self.draft.slots if slot.name not in explained and role_of(slot) == role]
