"""The built-in ways to judge a reply. They only ever read its text."""

import json
import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from decimal import Decimal

# A minus after a digit or a word is a hyphen or a subtraction.
_NUMBER = re.compile(
    r"((?<![\w)])[-\u2212]\$?)?"
    r"((?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}\b)?)"
)


def last_number(text: str) -> Decimal | None:
    numbers = [Decimal("-" * bool(sign) + digits.replace(",", "")) for sign, digits in _NUMBER.findall(text)[-1:]]
    return next(iter(numbers), None)


def exact_match(reply: str, reference: str) -> float:
    return reply.strip() == reference.strip()


def final_number(reply: str, reference: str) -> float:
    return last_number(reply) == last_number(reference)


def token_f1(reply: str, reference: str) -> float:
    """SQuAD's, over words, without case, punctuation and articles."""
    said, right = (_words(text) for text in (reply, reference))
    return 2 * (said & right).total() / (said.total() + right.total()) if said or right else 1


def _words(text: str) -> Counter[str]:
    words = text.lower().translate(str.maketrans("", "", string.punctuation)).split()
    return Counter(word for word in words if word not in ("a", "an", "the"))


def valid_json(reply: str, _reference: str) -> float:
    try:
        json.loads(reply, parse_constant=int)  # Python would take NaN and Infinity.
    except (ValueError, RecursionError):
        return 0
    return 1


def macro_f1(replies: Sequence[str], references: Sequence[str]) -> float:
    """The labels are the references' texts. A reply that is none of them only misses its own."""
    pairs = [(reply.strip(), reference.strip()) for reply, reference in zip(replies, references, strict=True)]
    said, right = Counter(reply for reply, _ in pairs), Counter(label for _, label in pairs)
    hits = Counter(label for reply, label in pairs if reply == label)
    return sum(2 * hits[label] / (said[label] + count) for label, count in right.items()) / len(right)


OF_A_REPLY: dict[str, Callable[[str, str], float]] = {
    metric.__name__: metric for metric in (exact_match, final_number, token_f1, valid_json)
}
