"""The capstone accepts right answers, and reports a mistake in its own part and in no other."""

import runpy

import pytest
from chapters import BOOK

WHOLE = BOOK / "whole"
check = runpy.run_path(WHOLE / "capstone.py")["check"]

RIGHT = {
    "camel": [
        ("scores.softmax(dim=-1) @", "(scores - scores.logsumexp(-1, keepdim=True)).exp() @"),
        ("masked_fill(~mask, -math.inf)", "masked_fill(~mask, -1e9)"),
        ("        if not growing.any():\n            break\n", ""),
        ("average.copy_(self.decay * average + (1 - self.decay) * new)",
         "average.lerp_(new, 1 - self.decay)"),
        ("(errors.sum(dim=1) / both.sum(dim=1)).mean()",
         "torch.stack([e[b].mean() for e, b in zip(errors, both)]).mean()"),
        ("self.norm(x + self.dropout(correction))",
         "self.norm(x + F.dropout(correction, self.dropout.p, self.training))"),
        # One part may rely on a method that the reader has added to another.
        ("    def forward(self, x, source, mask=None):",
         "    def forward(self, *given):\n        return self.attend(*given)\n\n"
         "    def attend(self, x, source, mask=None):"),
        ("super().forward(y, level, mask)", "self.attend(y, level, mask)"),
    ],
    "autocaption": [
        ("torch.distributions.Categorical(logits=logits[:, :-1]).sample()",
         "F.gumbel_softmax(logits[:, :-1]).argmax(dim=-1)"),
        ("len(written) < limit and not ended.all()", "len(written) < limit"),
        ("options.sample()", "F.gumbel_softmax(logits).argmax(dim=-1)"),
        ("torch.lerp(nodes[i], value, parts[1].sigmoid())",
         "parts[1].sigmoid() * value + (-parts[1]).sigmoid() * nodes[i]"),
        ("directions[:keep].T", "-directions[:keep].T"),
        ("len(vectors) ** 0.5", "(len(vectors) - 1) ** 0.5"),
        ("[..., None, None], -torch.inf)", "[..., None, None], -1e9)"),
        ("torch.randperm(len(features))[:40]", "torch.randint(len(features), (40,))"),
    ],
}  # fmt: skip
CAMEL_MISTAKES = [
    ("add_norm", "x + self.dropout(correction)", "self.dropout(x + correction)"),
    ("add_norm", "x + self.dropout(correction)", "x + correction"),
    (
        "attention_layer",
        "self.add_norm(x, self.out_proj(attended))",
        "self.add_norm(self.out_proj(attended), x)",
    ),
    ("memory_attention", "return keys, values\n", "return keys, keys\n"),
    ("camel", "self.dropout(y * width**0.5 +", "(self.dropout(y) * width**0.5 +"),
    ("moving_average", "(1 - self.decay) * new", "new"),
    ("vocabulary", "(-counts[word], word)", "-counts[word]"),
    ("vocabulary", "if len(ids) > max_length", "if len(ids) >= max_length"),
    ("attention", " / math.sqrt(keys.shape[-1])", ""),
    ("encoder_layer", "value=True", "value=False"),
    ("meshed_attention", "forward(y, level, mask)", "forward(y, level)"),
    ("camel", "x = layer(x, mask)", "x = layer(x)"),
    ("beam_search", "totals[..., PAD] = scores", "totals[..., END] = scores"),
    ("beam_search", "places[..., None] // words", "places[..., None] * 0"),
    ("train", "nn.utils.clip_grad_norm_(model.parameters(), 1.0)", "pass"),
    (
        "mean_teacher",
        "with torch.no_grad():\n            taught = s",
        "if 1:\n            taught = s",
    ),
    ("beam_loss", "rewards.mean(dim=1, keepdim=True)", "rewards.mean()"),
    ("train_scst", "model.eval()  # no dropout", "pass"),
    ("best_pairing", " & (theirs != PAD)", ""),
    ("best_pairing", "(mine != PAD) & ", ""),
    ("best_pairing", ".mean(dim=-1) * both", ".mean(dim=-1)"),
    ("best_pairing", "(errors.sum(dim=1) / both.sum(dim=1)).mean()", "errors.sum() / both.sum()"),
    ("best_pairing", "F.pad(theirs[:, :-1]", "F.pad(mine[:, :-1]"),
    ("with_teacher", "write(target, features)", "captions"),
    ("position_code", "angles.sin()", "angles.sine()"),
]
AUTOCAPTION_MISTAKES = [
    ("bounded", ".clamp(min=1).rsqrt()", ".rsqrt()"),
    ("graph_cell", "lerp(nodes[i], value", "lerp(value, nodes[i]"),
    ("graph_cell", "lerp(nodes[i], value", "lerp(nodes[-1], value"),
    ("graph_cell", "self.guard(torch.stack(leaves).mean(dim=0))", "self.guard(nodes[-1])"),
    ("masked_mean", " / real.sum(dim=1)", " / x.shape[1]"),
    ("teacher_forcing", "captions.shape[1], mask)", "captions.shape[1])"),
    ("tell", "logits=logits[:, :-1]", "logits=logits[:, :1]"),
    ("tell", "ended |= words == END", "ended = words == END"),
    ("tell", "logits[..., [PAD, START, UNKNOWN]] = -torch.inf  # never", "# never"),
    ("show_and_tell", "masked_mean(features, mask))", "masked_mean(features))"),
    ("whitener", "(x - average) @", "x @"),
    ("controller", "choice + len(NAMES) if k % 2 else choice", "choice"),
    ("controller", "options.sample()", "logits.argmax(dim=-1)"),
    ("controller", "entropy + options.entropy()", "options.entropy()"),
    ("reinforce", "(rewards - self.baseline)", "(rewards - before)"),
    ("as_supernet", "for i in range(1, j)", "for i in range(2, j)"),
    ("train_epoch", "next_cell(), targets != PAD", "next_cell(), targets >= PAD"),
    ("judge", "model.tell(features[images])", "model.tell(features[: len(images)])"),
    ("search", "-pair[1]", "pair[1]"),
    ("search", "reinforce.update(log_probs, entropy, rewards)", "pass"),
    ("phi", "self.linear(x), alpha=1.3", "self.linear(x)"),
    ("x_linear", "masked_mean(joint, mask)", "masked_mean(joint)"),
    ("x_linear", "scores.softmax(dim=1)", "scores.softmax(dim=-1)"),
    ("encoder_block", "regions + self.dropout(update)", "self.dropout(update)"),
    ("xlan", "masked_mean(regions, mask)", "masked_mean(regions)"),
    ("xlan", "g + self.dropout(context)", "g.expand_as(context)"),
    ("greedy_loss", "rewards[:, -1:]", "rewards.mean(dim=1, keepdim=True)"),
    ("encoder_block", "regions + self.dropout(update)", "self.dropout(regions + update)"),
    ("linear_and_norm", "outputs), nn.LayerNorm(outputs))", "outputs))"),
    ("xlan", "g + self.dropout(context)", "self.dropout(g + context)"),
    ("xlan", "self.lm_head(self.dropout(context))", "self.lm_head(context)"),
]


def faults(system, path, changes):
    """The verdict on each part that is not correct, in a copy of the script with these changes."""
    source = (WHOLE / f"{system}.py").read_text(encoding="utf-8")
    for old, new in changes:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    path.write_text(source, encoding="utf-8")
    found = {part: said for part, said in check(system, path).items() if said != "correct"}
    assert path.read_text(encoding="utf-8") == source
    return found


def rounds(system, mistakes):
    """Parts are judged separately, so one file can hold a mistake in each of many parts."""
    found = []
    for part, *change in mistakes:
        if all(part in each for each in found):
            found.append({})
        next(each for each in found if part not in each)[part] = change
    return [(system, each) for each in found]


@pytest.mark.parametrize("system", RIGHT)
def test_the_outline_has_no_answers_and_each_part_asks_to_be_written(system, tmp_path):
    found = check(system, path := tmp_path / "work" / "mine.py")
    assert all(said.startswith("write ") for said in found.values())
    assert found["cross_entropy"] == "write cross_entropy next"
    assert found["beam_search"] == "write beam_search next"
    assert "softmax" not in path.read_text(encoding="utf-8")


@pytest.mark.parametrize("system", RIGHT)
def test_other_right_answers_are_accepted(system, tmp_path):
    assert faults(system, tmp_path / "mine.py", RIGHT[system]) == {}


@pytest.mark.parametrize(
    ("system", "mistakes"),
    [
        *rounds("camel", CAMEL_MISTAKES),
        *rounds("autocaption", AUTOCAPTION_MISTAKES),
        # These parts have many others built on them, which must still be found correct.
        ("camel", {"attention": (" / math.sqrt(keys.shape[-1])", "")}),
        (
            "autocaption",
            {"bounded": (".clamp(min=1)", ""), "masked_mean": (" / real.sum(dim=1)", "")},
        ),
    ],
)
def test_only_the_parts_with_a_mistake_are_blamed(system, mistakes, tmp_path):
    found = faults(system, tmp_path / "mine.py", mistakes.values())
    assert found.keys() == mistakes.keys()
    for part, said in found.items():
        crashes = part == "position_code"
        assert said.startswith("not yet") and ("Error at line" if crashes else "expected") in said
