"""Tells whether a marker exists for time alone. In doubt, it does not."""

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


# Here "slow" names a mode, a job, a switch or a kernel, and says nothing of the marker's own reason.
_SLOW_AS_A_NAME = _words(r"slow[ -](?:grad(?:grad)?check|mode|path|kernel|fallback|implementation)")
_TIME = _words(r"""
    slow(?:ly|er|est|ness)? | sluggish | expensive | costly | lengthy | long[ -]running | time[ -]consuming
    | (?:too|very|so|quite|really)[ ]long(?![ ](?:for|to[ ]fit)) | (?:too[ ]much|(?:a[ ])?lots?[ ]of|long)[ ]time
    | t(?:akes?|aking|ook)[ ](?:\w+[ ])?(?:ages|forever|long(?:er)?|a[ ]while|time)
    | (?:t(?:akes?|aking|ook)|needs?|runs?|lasts?)[ ](?:[\w~<>]+[ ]){0,3}[~<>]?[\d.]+[ ]?(?:s|secs?|mins?|m|h|hrs?)
    | (?:\d+)?(?:seconds|minutes?|hours?) | tim(?:es?|ed|ing)[ -]?outs?
    | (?:long|high|reduces?|saves?)[ ](?:\w+[ ])?run[ -]?time
    | (?:save|saves|saving|reduce|reduces|cut|ci|test|testing)[ ]time | speed(?:s|ing)?[ ](?:\w+[ ])?up | for[ ]speed
    | faster | --run-?slow | run_?slow\w* | \w+_slow(?:_tests?)?
""")
_OTHER = _words(r"""
    fail\w* | flak\w* | crash\w* | segfault\w* | segv | abort\w* | hang\w* | deadlock\w* | freez\w* | stuck
    | bug\w* | broke\w* | break\w* | wrong\w* | incorrect\w* | inaccura\w* | mismatch\w* | \w*errors? | \w*exceptions?
    | raises? | throws? | nans? | inf | overflow\w* | unstable | \w*stabilit\w* | precision | toleranc\w* | rounding
    | non-?determin\w* | random\w* | intermittent\w* | sporadic\w* | sometimes | occasional\w* | diverg\w* | converg\w*
    | memory | ram | oom\w* | \d+[ ]?[gm]i?b | leak\w* | disk | download\w* | network | internet | weights
    | licen[cs]e\w* | unsupported | unimplemented | deprecated | missing | unavailable | redundant | obsolete | fixme
    | removed | renamed | rewrit\w* | replaced
    | (?:not|no|never)[ ](?:\w+[ ])?(?:support|implement|work|available|pass|differentiable|need|slow)\w*
    | (?:needs?|requires?)[ ](?:an?[ ]|\d+[ ])?(?:gpus?|cuda)
    | windows | win32 | mac(?:os)? | osx | darwin | rocm | mps | xpu | xla | tpu | arm\w* | aarch64 | s390x | ppc\w*
    | amd | intel | nvidia | apple | [avh]100 | m[1-9] | (?:py|python|torch|pytorch|numpy)[ ]?[<>=]*[ ]?\d\S*
    | asan | ubsan | tsan | valgrind | debug | dynamo | inductor | coverage
    | https?://\S+ | issues? | \#\d+ | gh-\d+
""")
# Words that give no reason at all: they say what is skipped, where, or how to run it.
_FILLER = r"""(?:(?:
    skip(?:s|ped|ping)? | disabled? | marked | note | nb | todo | tests? | this | it | is | them | for | now | so
    | we | by | default | (?=\w*[\d_])\w+
    | on | in | the | a | with | without | only | use | using | run | set | pass | to | enable | ci | locally | nightly
    | especially | fast | full | mode | instead | works | passes | fine | ok | otherwise | though | here | enough | even
    | compute | check | complete | finish | execute | each | per | case | time | than | more | of | at | all | jacobian
    | github | actions | runners? | machines? | when | too | very | many | kernels? | images? | batch(?:es)? | tensors?
    | travis | jenkins | circleci | unit | these | shapes? | opt | option | flag | env | environment | variable
    | large | big | inputs? | sizes? | cpu | cuda | gpu | complex | float | double | (?:grad){1,2}(?:check)?
)\b\W*)*"""
_NO_REASON = re.compile(
    rf"(?:alternatively|todo|consider|maybe)?\W*(?:reduce|shrink|benchmark|re-?measure|re-?enable)\b.* | {_FILLER}",
    re.IGNORECASE | re.VERBOSE,
)
# What may follow the words for time: filler, and a few words that say for what.
_NOTHING_MORE = re.compile(rf"\W*{_FILLER}(?:for\b(?:\W+\w+){{1,3}}\W*)?", re.IGNORECASE | re.VERBOSE)
# What may not stand before them: then something else is slow, or something else happens too.
_ASIDE = _words("which | who | that | makes? | causes? | leaves? | other | later | if | unless")
# In the comment of a mark that is named slow, these state a condition, where other words describe the test.
_DEMAND = _words("needs? | requires? | must | not(?![ ](?:an?|run)\\b) | never | cannot")
_THAT = _words("(?:tests?|checks?|cases?)[ ](?:that|which)")
_CLAUSE_END = re.compile(
    r"[;!()\n]|[.,:](?:\s|$)|\s[-\u2013\u2014+&]+\s|\b(?:and|but|also|plus|or|besides)\b", re.IGNORECASE
)
# A comment's line that ends in one of these, or is this long, goes on in the next.
_WRAPPED = re.compile(
    r"(?m)(^.{60,}|\b(?:a|an|the|is|are|to|of|on|in|for|with|too|very|needs|takes|runs))\n(?=[a-z\d])"
)
_TROUBLE = _words(r"""
    flak\w* | (?<!not[ ])fail(?:s|ing)?(?!-) | intermittent\w* | sporadic\w*
    | segfault\w* | hangs | oom | out[ ]of[ ]memory
""")
_SELECTION = re.compile(r"""-m[ =]*["']*not \w+""")
_HEDGE_OR_LIMIT = _words(r"""
    can | may | might | not | fast\w* | quick\w* | short | under | within | less | limit\w* | time-?outs?
""")
_SLOW_NAME = re.compile(
    r"(?:^|_)(?:(?:very|too|super|extra)?slow(?:test)?|expensive|heavy|lengthy|long_?run(?:ning)?|time_?consuming)"
    r"(?:_tests?)?$|^long$",
    re.IGNORECASE,
)


def is_slow_name(name: str) -> bool:
    """Whether it is like `slow`, `slowTest` or `expensive`, as `slow_conv3d` and `not_slow` are not."""
    return bool(_SLOW_NAME.search(name)) and not name.lower().startswith(("not", "non", "no_"))


@cache
def classify(text: str, *, named_slow: bool = False) -> About:
    """Tells what a reason is about. Where the marker is `named_slow`, its comment is free to describe the test."""
    plain = _plain(text)
    if not named_slow and not _TIME.search(plain):
        return About.OTHER
    if not _OTHER.search(plain) and (_demands_nothing(plain) if named_slow else says_nothing_else(text)):
        return About.TIME
    return About.MIXED


def says_nothing_else(text: str) -> bool:
    """Whether each clause is about time or gives no reason, so that the text can go with its marker."""
    clauses = (clause.strip(" \t\"'`") for clause in _CLAUSE_END.split(_plain(text)))
    return all(map(_is_only_time, clauses))


def _demands_nothing(text: str) -> bool:
    demands = (clause for clause in _CLAUSE_END.split(text) if _DEMAND.search(clause) and not _TIME.search(clause))
    return all(_NO_REASON.fullmatch(" ".join(_DEMAND.sub("", clause).split())) for clause in demands)


def _is_only_time(clause: str) -> bool:
    """Whether time is all that it speaks of. "The timeout argument was removed" only has such a word."""
    if time := _TIME.search(clause):
        before, after = clause[: time.start()], _TIME.sub("", clause[time.end() :])
        return bool(_NOTHING_MORE.fullmatch(after)) and not _ASIDE.search(_THAT.sub("", before))
    return bool(_NO_REASON.fullmatch(clause))


def mentions_time(text: str) -> bool:
    return bool(_TIME.search(_plain(text)))


def names_a_gpu(text: str) -> bool:
    return bool(re.search("cuda|gpu|accelerator", text, re.IGNORECASE))


def trouble_in(docstring: str) -> str:
    """Finds the line in which a test says of itself that it is unreliable."""
    return next((line.strip() for line in docstring.splitlines() if _TROUBLE.search(line)), "")


def describes_slow_tests(description: str) -> bool:
    """Whether time is the point of the text that a pytest mark is registered with, and not an aside."""
    opening = _CLAUSE_END.split(_plain(description))[0]
    return bool(_TIME.search(opening)) and not _HEDGE_OR_LIMIT.search(opening)


def _plain(text: str) -> str:
    text = _SELECTION.sub("", _WRAPPED.sub(r"\1 ", text)).replace("n't", " not")
    return _SLOW_AS_A_NAME.sub("gradcheck", text)


def join(*parts: str) -> str:
    """Joins a marker's texts and comments into one reason, without the placeholder that says nothing."""
    return "\n".join(dict.fromkeys(part for part in parts if part and part != "Skipped!"))
