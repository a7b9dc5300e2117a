"""The one language for choosing parts of a tree: patterns, classes and predicates.

`read_rules` turns what the user wrote into a list of `Rule`s, and `resolve` finds the
parts that each rule names. All the rules are merged into one trie, which is walked
beside the tree, so that a rule for each leaf still takes linear time.
"""

import contextvars
import dataclasses
import difflib
import heapq
import re
from collections.abc import (
    Callable,
    Container,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax.tree_util as jtu
from jaxtyping import PyTree

from jarp_eqx._internals import ask_predicate
from jarp_eqx._partition._arrays import is_python_number
from jarp_eqx._paths._parts import RAW, Part, child_path, is_small, subtree
from jarp_eqx._text import described, short

# A pattern, a class, or a predicate on array leaves.
RuleLike: TypeAlias = str | type | Callable[[Any], object]
# `{rule: value}`. The keys are `Any`, since type checkers let no `dict[str, ...]` pass
# for a mapping with wider keys.
ByRule = Mapping[Any, Any]

# Set while `optimizer` runs its inner optimiser, to the paths of the arrays that are
# unconstrained. Masks and labels there get `None` for each array that is not trained.
IN_OPTIMIZER = contextvars.ContextVar[Container[str] | None]("raw_paths", default=None)


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """One rule with its value.

    Attributes:
        steps: The keys of the dicts that it is nested in, and then the rule itself.
        value: What the user gave for it; `True` if it came without a value.
    """

    steps: tuple[RuleLike, ...]
    value: Any = True

    @property
    def is_exact(self) -> bool:
        """Whether it singles out the part that it names, which a wildcard does not."""
        last = self.steps[-1]
        return not isinstance(last, str) or "*" not in last.rpartition(".")[2]

    @property
    def is_predicate(self) -> bool:
        return not isinstance(self.steps[-1], str | type)

    @property
    def is_everything(self) -> bool:
        return self.steps == ("**",)

    def __str__(self) -> str:
        last = self.steps[-1]
        if all(isinstance(step, str) for step in self.steps):
            return f"the pattern {'.'.join(map(str, self.steps))!r}"
        kind = "predicate"
        if not self.is_predicate:
            kind = "pattern" if isinstance(last, str) else "class"
        outer = "".join(f" in {short(step)}" for step in reversed(self.steps[:-1]))
        return f"the {kind} {short(last)}{outer}"


class Match(NamedTuple):
    """A part that a rule names.

    Attributes:
        position: The index of the part in the list of parts.
        path: The path that matched. It is shorter than the part's own where the rule
            names the start of a dotted key, as `"head"` does in `{"head.bias": ...}`.
        may_train: Whether the rule spells out each fixed field on the way, if any.
    """

    position: int
    path: str
    may_train: bool = True


def is_rule(value: object) -> bool:
    if isinstance(value, str | type | eqx.Partial | jtu.Partial):
        return True
    # A module can be callable too, but then it is a tree of bools.
    return callable(value) and not jtu.is_tree_node(type(value))


def are_rules(value: object) -> bool:
    """Whether `value` is a rule, or a list of rules."""
    if type(value) in (list, tuple, set, frozenset):
        return all(map(is_rule, value))  # pyright: ignore[reportArgumentType]
    return is_rule(value)


def read_rules(given: Any, subject: str, *, nests: bool = True) -> list[Rule]:
    """Read a rule, a list of rules, or `{rule: value}`.

    Args:
        given: What the user wrote. `None` is no rule.
        subject: The function and option that it was given to, for errors.
        nests: Whether a dict as a value holds more rules, for what is below its key.
    """
    if not isinstance(given, Mapping):
        steps: list[Any] = [] if given is None else [given]
        if isinstance(given, Iterable) and not is_rule(given):
            steps = list(given)
        for step in steps:
            if not is_rule(step):
                raise TypeError(
                    f'{subject} takes patterns such as "**.bias", classes and '
                    f"predicates, alone or in a list; got {described(step)}."
                )
        return [Rule((step,)) for step in steps]
    rules = []
    for key, value in given.items():
        for step in _steps_of_key(key):
            if nests and isinstance(value, Mapping):
                inner = read_rules(value, subject)
                rules += [Rule((step, *rule.steps), rule.value) for rule in inner]
            else:
                rules.append(Rule((step,), value))
    return rules


def _steps_of_key(key: Any) -> Iterable[RuleLike]:
    if is_rule(key):
        return [key]
    if type(key) is tuple and are_rules(key):
        return key
    return [str(key)]  # such as the 0 or the 0.5 of a dict that is like the tree


def read_values(
    given: object, subject: str, example: str, *, nests: bool = True
) -> list[Rule]:
    """`read_rules`, for an option where each rule needs a value."""
    if not isinstance(given, Mapping | None):
        raise TypeError(
            f"{subject} takes values by pattern, class or predicate, as in {example}; "
            f"got {described(given)}."
        )
    return read_rules(given, subject, nests=nests)


class _Segment(NamedTuple):
    """One step down a tree, as patterns see it. Its text may have dots in it."""

    text: str
    splits: bool = False  # whether it also counts as the pieces between its dots


class DottedKey(str):
    """A path that remembers where its segments end, since one has a dot in it.

    As a key of `params`, it lets `"pH7"` tell `pH7.k` from `pH7.5.k`, as it does in the
    model. Pickles name this class.
    """

    segments: tuple[tuple[str, bool], ...]


def _segments(all_parts: Sequence[Part], part: Part) -> list[_Segment]:
    """How patterns read the name that a part has in its parent."""
    name = part.name
    if isinstance(name, DottedKey):
        return [_Segment(*segment) for segment in name.segments]
    if not isinstance(name, str) or "." not in name:
        return [_Segment(str(name))]
    pieces, siblings = name.split("."), all_parts[part.parent].value
    starts = (".".join(pieces[:end]) for end in range(1, len(pieces)))
    if isinstance(siblings, dict) and any(start in siblings for start in starts):
        return [_Segment(name)]  # beside the key "pH7", "pH7.5" is no part of it
    if part.is_node and not _is_masked(part):
        return [_Segment(name, splits=True)]
    return list(map(_Segment, pieces))


def flat_key(all_parts: Sequence[Part], part: Part, *endings: str) -> str:
    """A part's path as a key of a flat dict, where patterns mean what they do here."""
    path, segments = part.path, [_Segment(ending) for ending in endings]
    for ending in endings:
        path = child_path(path, ending)
    if part.path.count(".") < part.depth:  # no name on the way has a dot
        return path
    while part.parent >= 0:
        segments[:0] = _segments(all_parts, part)
        part = all_parts[part.parent]
    if not any("." in segment.text for segment in segments):
        return path
    key = DottedKey(path)
    key.segments = tuple((segment.text, segment.splits) for segment in segments)
    return key


def _is_masked(part: Part) -> bool:
    """Whether this stands for an array of another group in optax, or a fixed one."""
    if part.value is None:
        return IN_OPTIMIZER.get() is not None
    return type(part.value).__name__ == "MaskedNode"


def stands_for_array(part: Part) -> bool:
    return part.is_array or _is_masked(part)


class _Node:
    """A node of the trie: the rules that end here, and the steps that go on."""

    def __init__(self, repeats: bool = False) -> None:
        self.rules: list[Rule] = []
        self.literals: dict[str, _Node] = {}
        self.wildcards: dict[re.Pattern[str], _Node] = {}
        self.tests: list[tuple[Any, _Node]] = []  # classes and predicates
        self.double_star: _Node | None = None
        self.repeats = repeats  # whether this is a `**`, which any segment stays in

    def after(self, step: RuleLike) -> "_Node":
        """The node that a step leads to, which is added if it is new."""
        if not isinstance(step, str):
            node = _Node()
            self.after("**").tests.append((step, node))
            return node
        node = self
        for text in step.split("."):
            if text == "**":
                node.double_star = node.double_star or _Node(repeats=True)
                node = node.double_star
            elif "*" in text:
                regex = ".*".join(map(re.escape, re.split(r"\*+", text)))
                node = node.wildcards.setdefault(re.compile(regex, re.DOTALL), _Node())
            else:
                node = node.literals.setdefault(text, _Node())
        return node


def _trie(rules: Iterable[Rule]) -> _Node:
    root = _Node()
    for rule in rules:
        node = root
        for step in rule.steps:
            node = node.after(step)
        node.rules.append(rule)
    return root


# The nodes of the trie that a path leads to, each with its `Match.may_train`.
_Reached = dict[_Node, bool]


def _reach(reached: _Reached, node: _Node | None, may_train: bool) -> _Reached:
    while node is not None:  # `**` matches no segment at all, too
        reached[node] = may_train or reached.get(node, False)
        node = node.double_star
    return reached


def _step(before: _Reached, text: str, is_fixed_field: bool = False) -> _Reached:
    """Go down by one segment. No wildcard spells out a fixed field."""
    after: _Reached = {}
    for node, may_train in before.items():
        literal: _Node | None = node
        for piece in text.split("."):
            literal = literal and literal.literals.get(piece)
        _reach(after, literal, may_train)
        may_train = may_train and not is_fixed_field
        for regex, target in node.wildcards.items():
            if regex.fullmatch(text):
                _reach(after, target, may_train)
        if node.repeats:
            _reach(after, node, may_train)
    return after


def _enter(
    before: _Reached, all_parts: Sequence[Part], part: Part
) -> list[tuple[str, _Reached]]:
    """Go down into a part. Give each path on the way, with what it reaches."""
    path, stops = all_parts[part.parent].path, []
    segments = _segments(all_parts, part)
    for number, (text, splits) in enumerate(segments, start=1):
        is_fixed_field = part.is_fixed_field and number == len(segments)
        after = _step(before, text, is_fixed_field)
        if splits:
            *pieces, last = text.split(".")
            start = path
            for piece in pieces:
                before, start = _step(before, piece), child_path(start, piece)
                stops.append((start, before))
            for node, may_train in _step(before, last, is_fixed_field).items():
                _reach(after, node, may_train)
        before, path = after, child_path(path, text)
        stops.append((path, after))
    if path in (IN_OPTIMIZER.get() or ()):  # "**.raw" names it, as it does in `params`
        stops.append((path, _step(before, RAW)))
    return stops


def _passes(test: Any, part: Part, sees_numbers: bool) -> bool:
    if isinstance(test, type):
        return isinstance(part.value, test)
    if part.is_array:
        return ask_predicate(test, part.value)
    if not (sees_numbers and part.is_leaf and is_python_number(part.value)):
        return False
    try:
        return bool(test(part.value))
    except (AttributeError, TypeError):  # it is about arrays, as `x.ndim > 1` is
        return False


def _apply_tests(reached: _Reached, part: Part, sees_numbers: bool) -> None:
    """Add to `reached` what lies behind the classes and predicates that `part` fits."""
    pending = [node for node in reached if node.tests]
    while pending:
        node = pending.pop()
        for test, target in node.tests:
            if _passes(test, part, sees_numbers):
                behind = _reach({}, target, reached[node])
                reached |= behind
                pending += behind


def resolve(
    rules: Sequence[Rule],
    all_parts: Sequence[Part],
    subject: str | None,
    *,
    root: int = 0,
    sees_numbers: bool = False,
) -> dict[Rule, list[Match]]:
    """Find the parts that each rule names. It covers those, and all below them.

    Args:
        rules: The rules, in order.
        all_parts: The parts of the tree.
        subject: Who asks, for the error if a rule matches nothing. `None` allows that.
        root: The index of the part that the rules start from.
        sees_numbers: Whether predicates see Python numbers as well as arrays.

    Returns:
        For each rule, in order, its matches in the order of the tree.
    """
    matches: dict[Rule, list[Match]] = {rule: [] for rule in rules}
    reached_at: dict[int, _Reached] = {}
    for index in subtree(all_parts, root) if rules else ():
        part = all_parts[index]
        if index == root:
            stops = [(part.path, _reach({}, _trie(rules), True))]
        elif before := reached_at.get(part.parent):
            stops = _enter(before, all_parts, part)
        else:
            continue
        reached_at[index] = stops[-1][1]
        _apply_tests(reached_at[index], part, sees_numbers)
        for path, reached in stops:
            # The start of a fixed field's name does not spell it out.
            is_spelled = reached is reached_at[index] or not part.is_fixed_field
            for node, may_train in reached.items():
                for rule in node.rules:
                    matches[rule].append(Match(index, path, may_train and is_spelled))
    for rule in rules if subject is not None else ():
        if not matches[rule] and not _may_match_a_masked_array(rule, all_parts):
            raise matches_nothing(rule, all_parts, str(subject))
    return matches


def _may_match_a_masked_array(rule: Rule, all_parts: Sequence[Part]) -> bool:
    return rule.is_predicate and any(map(_is_masked, all_parts))


def covered(all_parts: Sequence[Part], matches: Iterable[Match]) -> Iterator[int]:
    """The index of each part that is named by one of the matches, or is below one."""
    end = 0
    for match in matches:
        if match.position >= end:
            indices = subtree(all_parts, match.position)
            end = indices.stop
            yield from indices


def winners(
    all_parts: Sequence[Part], matches: Mapping[Rule, Iterable[Match]]
) -> dict[int, Rule]:
    """For each part that is covered, by its index, the last rule that covers it."""
    return {
        index: rule
        for rule, of_rule in matches.items()
        for index in covered(all_parts, of_rule)
    }


def opener(rules: Sequence[Rule]) -> Callable[[str, PyTree], bool]:
    """The `opens` of a walk that must find what these rules name in metadata too."""
    start = _reach({}, _trie(rules), True)

    def opens(path: str, node: PyTree) -> bool:
        if is_small(path, node):
            return True
        reached = start
        for text in path.split("."):
            reached = _step(reached, text)
        return any(x.repeats or x.literals or x.wildcards for x in reached)

    return opens


def matches_nothing(rule: Rule, all_parts: Sequence[Part], subject: str) -> ValueError:
    last = rule.steps[-1]
    if rule.is_predicate:
        advice = (
            "A predicate sees only leaves, and never a layer. To choose layers, pass "
            "the class itself, as in eqx.nn.LayerNorm."
        )
    elif isinstance(last, type):
        advice = (
            "A flat dict such as `params` holds no layers. To choose from one by "
            f"class, pass the paths: list(jarp.tree.find(model, {last.__name__}))."
        )
    else:
        pattern = ".".join(step for step in rule.steps if isinstance(step, str))
        # The keys inside a `repr=False` field are part of its value.
        paths = (
            part.path for part in all_parts if not all_parts[part.parent].is_hidden
        )
        nearest = nearest_paths(pattern, paths)
        advice = "The tree has no parts."
        if nearest:
            advice = f"The nearest paths are {', '.join(map(repr, nearest))}."
        if pattern.endswith("]"):
            advice += (
                " Only select= and exclude= take entries of an array, as in x[0], "
                "x[1:3, 0] or blocks.**[:2]."
            )
    return ValueError(f"{subject}: {rule} matches nothing. {advice}")


def nearest_paths(pattern: str, paths: Iterable[Hashable], count: int = 5) -> list[str]:
    """The paths that are most like a pattern, which may have been mistyped."""
    wanted = pattern.replace("**.", "")
    num_segments = wanted.count(".") + 1

    def likeness(path: str) -> float:
        ending = ".".join(path.split(".")[-num_segments:])
        return max(
            difflib.SequenceMatcher(None, wanted, text).ratio()
            for text in (path, ending)
        )

    candidates = dict.fromkeys(str(path) for path in paths if path != "")
    return heapq.nlargest(count, candidates, key=likeness)
