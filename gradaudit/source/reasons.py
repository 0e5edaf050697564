"""Tells whether a marker exists for time alone. In doubt, it does not.

The rule: some clause has a phrase for time, and every other word is a known one. A clause with such a phrase may say
what is slow and where. Any other clause may say only that the test is skipped, or how to run it.
"""

import re
from functools import cache

from gradaudit.common.records import TextEnum


class About(TextEnum):
    """What a marker's reason speaks of."""

    TIME = "time"
    MIXED = "mixed"  # time, and something else as well
    OTHER = "other"


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![\w-])(?:{pattern})(?!\w)", re.IGNORECASE | re.VERBOSE)


# Here "slow" names a mode or a kernel, or is part of a command, and says nothing of the marker's own reason.
_SLOW_AS_A_NAME = _words(r"""
    slow[ -](?:grad(?:grad)?check|mode|path|kernel|fallback|implementation) | -m[ =]*["']*not[ ]\w+
""")
_TIME = _words(r"""
    (?:too[ ])?(?:slow(?:ly|er|est|ness|s[ ]down)? | sluggish | expensive | costly | lengthy | time[ -]consuming)
    | long[ -]running | (?:too|very|so|quite|really)[ ]long(?![ ](?:for|to[ ]fit))(?:[ ]time)?
    | (?:too[ ]much|lots?[ ]of|long|saves?|saving|reduces?|cuts?|ci|test|testing)[ ]
      (?:ci[ ]|test[ ])?(?:run[ -]?)?time(?![ ](?:limit|budget))
    | t(?:akes?|aking|ook)[ ](?:ages|forever|(?:too[ ])?long(?:er)?(?:[ ]time)?|a[ ]while|time)
    | (?:needs[ ])?(?:\d[\d.]*\+?[ -]?(?:s|secs?|mins?|h|hrs?) | (?:\d[\d.]*\+?[ -]?)?(?:seconds|minutes?|hours?))
    | tim(?:es?|ed|ing)[ -]?outs? | time[ ](?:limit|budget)s? | speeds?[ ]up | for[ ]speed | faster
    | keeps?[ ](?:\w+[ ]){1,3}(?:fast|quick|short)
    | (?:needs?[ ]|requires?[ ])?(?:--(?:run-?)?slow | run_?slow(?:_tests?)? | \w+_with_slow)(?:=\w+)?
""")
# Harmless as a whole, though some of their words are not harmless alone.
_HARMLESS_PHRASES = _words(r"""
    but[ ](?:it[ ])?(?:works|passes)(?![ ]\w) | not[ ]run[ ]by[ ]default | opt[ -]in
    | benchmark[ ]again(?:[ ]with[ ]the[ ]new[ ]implementation)? | (?:reduce|shrink)[ ](?:the[ ])?input[ ]sizes?
    | cpu[ ]and[ ](?:cuda|gpu) | only(?=[ ]run[ ](?:nightly|manually|with[ ]--))
    | (?:float|complex)\d+ | \d+(?:x\d+)+ | [1-5]d
""")
_HOW_TO_RUN = """
    a an the this these it its is are be s we so to for with by in on now here otherwise alternatively instead just
    skip skips skipped skipping disable disabled marked enable run set use pass option flag todo note nb
    default manually locally nightly ci test tests
"""
# None of these may name a fault, a need or a platform.
_WHAT_IS_SLOW = """
    of at as per each all when due than especially would using
    very quite really rather pretty extremely way far much bit somewhat prohibitively painfully computationally
    about around almost nearly roughly approximately over more several few many two three five ten half
    take takes taking took runs running exceed exceeds compute computing computation complete finish execute
    regular routine every commit pr github actions travis jenkins circleci runner runners job suite unit testing
    case cases check checks checking grad grads gradgrad gradcheck gradchecks gradgradcheck gradient gradients
    jacobian jacobians hessian derivative derivatives backward forward numerical finite differences
    second higher order fast full mode op ops operator function kernel kernels layer model module conv convolution
    attention sparse dense large larger big input inputs size sizes shape shapes sample samples tensor tensors
    image images batch batches cpu cuda gpu complex float double
"""
_IN_ANY_CLAUSE = frozenset(_HOW_TO_RUN.split())
_BESIDE_TIME = _IN_ANY_CLAUSE.union(_WHAT_IS_SLOW.split())
_UNRELIABLE = _words(r"""
    flak\w* | (?<!not[ ])fail(?:s|ing)?(?!-) | intermittent\w* | sporadic\w*
    | segfault\w* | hangs | oom | out[ ]of[ ]memory
""")
_FAULT = _words(r"""
    crash\w* | segfault\w* | hang(?:s|ing)? | deadlock\w* | broken | flaky | bugs? | buggy | unsupported | fixme
    | fail(?:s|ing|ures) | known[ ]\w+ | \#\d+ | ^(?:needs|requires)
""")
# The comment of a mark that is named slow may describe the test in any words but these.
_SECOND_REASON = _words(r"""
    fail\w* | flak\w* | crash\w* | segfault\w* | segv | abort\w* | hang\w* | deadlock\w* | freez\w* | stuck
    | bug\w* | broke\w* | break\w* | wrong\w* | incorrect\w* | inaccura\w* | mismatch\w* | \w*errors? | \w*exceptions?
    | raises? | throws? | nans? | inf | overflow\w* | unstable | \w*stabilit\w* | precision | toleranc\w* | rounding
    | non-?determin\w* | random\w* | intermittent\w* | sporadic\w* | sometimes | occasional\w* | diverg\w* | converg\w*
    | memory | ram | oom\w* | \d+[ ]?[gm]i?b | leak\w* | disk | download\w* | network | internet | weights
    | licen[cs]e\w* | unsupported | unimplemented | deprecated | missing | unavailable | redundant | obsolete | fixme
    | removed | renamed | rewrit\w* | replaced | garbage | corrupt\w* | overwrit\w* | blocked | var(?:y|ies)
    | needs? | requires? | must | never | cannot | not(?![ ]an?\b) | no[ ](?:\w+[ ])?(?:support|work|need)\w*
    | windows | win32 | mac(?:os)? | osx | darwin | rocm | mps | xpu | xla | tpu | arm\w* | aarch64 | s390x | ppc\w*
    | amd | intel | nvidia | apple | [avh]100 | m[1-9] | (?:py|python|torch|pytorch|numpy)[ ]?[<>=]*[ ]?\d\S*
    | asan | ubsan | tsan | valgrind | debug | dynamo | inductor | coverage
    | https?://\S+ | issues? | \#\d+ | gh-\d+
""")
# With a second reason, these show that a text gives a cause, and does not just describe a test.
_CAUSE = _words(r"""
    because | since | due | no | lacks? | cuda | (?:multi-?)?gpus? | accelerators? | distributed | external | remote
    | online | manual | data[ ]?sets? | credentials | servers? | destructive | unsafe | dangerous | known | optional
""")
_CLAUSE_END = re.compile(
    r"[;!?()\n]|[.,:](?:\s|$)|\s[-+&/]+\s|[\u2013\u2014]|\b(?:and|but|also|plus|or|besides|since|because(?! of))\b",
    re.IGNORECASE,
)
# A comment's line that ends in one of these goes on in the next.
_WRAPPED = re.compile(r"\b(a|an|the|is|are|to|of|on|in|for|with|too|very|needs|takes|runs)\n")
_HEDGE_OR_LIMIT = _words(r"""
    can | may | might | not | fast\w* | quick\w* | short | under | within | less | limit\w* | budget\w* | time-?outs?
""")
_SLOW_NAME = re.compile(
    r"(?:^|_)(?:(?:very|too|super|extra)?slow(?:test)?|expensive|heavy|lengthy|long_?run(?:ning)?|time_?consuming)"
    r"(?:_tests?|_grad(?:ients?|_?checks?|s)?)?$|^long$",
    re.IGNORECASE,
)


def is_slow_name(name: str) -> bool:
    """Whether it is like `slow`, `slowTest` or `slow_gradient`, as `slow_conv3d` and `not_slow` are not."""
    return bool(_SLOW_NAME.search(name)) and not name.lower().startswith(("not", "non", "no_"))


@cache
def classify(text: str, *, named_slow: bool = False) -> About:
    """Tells what a reason is about. Where the marker is `named_slow`, its comment is free to describe the test."""
    if named_slow:
        return About.MIXED if _SECOND_REASON.search(_TIME.sub(" ", _pruned(text))) else About.TIME
    if not mentions_time(text):
        return About.OTHER
    return About.TIME if says_nothing_else(text) else About.MIXED


def says_nothing_else(text: str) -> bool:
    """Whether each clause is about time or gives no reason, so that the text can go with its marker."""
    return all(map(_has_only_known_words, _CLAUSE_END.split(_pruned(text))))


def names_a_cause(text: str) -> bool:
    """Whether it speaks of a fault, a need or a platform."""
    rest = _TIME.sub(" ", _pruned(text)).replace("_", " ")
    causes = (found.group().lower() for found in _CAUSE.finditer(rest))
    explains_time = {"because", "since", "due"} if mentions_time(text) else set()
    return bool(_SECOND_REASON.search(rest)) or not explains_time.issuperset(causes)


def may_be_time(reason: str) -> bool:
    """Whether a skip gives no reason, or an unclear one that mentions time. Its cases are then worth a run.

    A clause about time may use any words, and so may its explanation. Another clause with new words is another reason.
    """
    if not mentions_time(reason):
        return says_nothing_else(reason)
    clauses = _CLAUSE_END.split(re.sub(r"(?i)[:(]|\b(?:since|because)\b", " ", _pruned(reason)))
    others = (clause for clause in clauses if not _TIME.search(clause))
    return not names_a_cause(reason) and _BESIDE_TIME.issuperset(re.findall(r"\w+", " ".join(others).lower()))


def _has_only_known_words(clause: str) -> bool:
    rest, about_time = _TIME.subn(" ", clause)
    known = _BESIDE_TIME if about_time else _IN_ANY_CLAUSE
    return known.issuperset(re.findall(r"\w+", rest.lower()))


def _pruned(text: str) -> str:
    return _HARMLESS_PHRASES.sub(" ", _plain(text))


def mentions_time(text: str) -> bool:
    return bool(_TIME.search(_plain(text)))


def names_a_gpu(text: str) -> bool:
    return bool(re.search("cuda|gpu|accelerator", text, re.IGNORECASE))


def trouble_in(docstring: str) -> str:
    """Finds the line in which a test says of itself that it is unreliable."""
    return next((line.strip() for line in docstring.splitlines() if _UNRELIABLE.search(line)), "")


def fault_in(text: str) -> str:
    """Finds a line that names a fault or a need, in text that is mostly about something else."""
    return next((line for line in map(str.strip, text.splitlines()) if _FAULT.search(line)), "")


def describes_slow_tests(description: str) -> bool:
    """Whether time is the point of the text that a pytest mark is registered with, and not an aside."""
    opening = _CLAUSE_END.split(_plain(description))[0]
    return bool(_TIME.search(opening)) and not _HEDGE_OR_LIMIT.search(opening)


def _plain(text: str) -> str:
    text = re.sub("n['\u2019]t", " not", _WRAPPED.sub(r"\1 ", text))
    return _SLOW_AS_A_NAME.sub("gradcheck", text)


def join(*parts: str) -> str:
    """Joins a marker's texts and comments into one reason, without the placeholder that says nothing."""
    return "\n".join(dict.fromkeys(part for part in parts if part and part != "Skipped!"))
