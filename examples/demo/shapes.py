"""Made-up pictures of a few shapes, and questions about them."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ["red", "green", "blue", "yellow", "purple", "orange"]
SIDES = {"triangle": 3, "square": 4, "hexagon": 6, "circle": 40}
BINS = dict(zip(SIDES, ["north", "south", "east", "west"], strict=True))  # A rule that no model can know beforehand.
COUNTS = ["one", "two", "three", "four", "five", "six"]
_CELL = 64


def write_questions(file: Path, pictures: int, questions: int, seed: int) -> list[dict[str, str]]:
    """Up to five for each picture, in rows that follow each other."""
    generator, rows = random.Random(seed), []
    file.parent.mkdir(parents=True, exist_ok=True)
    for number in range(pictures):
        colour, shape, count = (generator.choice(list(choices)) for choices in (COLOURS, SIDES, COUNTS))
        cells = generator.sample(range(16), COUNTS.index(count) + 1)
        picture, name = Image.new("RGB", (4 * _CELL, 4 * _CELL), "white"), f"{file.stem}-{number}.png"
        for cell in cells:
            circle = (cell % 4 + 0.5) * _CELL, (cell // 4 + 0.5) * _CELL, generator.randint(18, 28)
            ImageDraw.Draw(picture).regular_polygon(circle, SIDES[shape], fill=colour)
        picture.save(file.parent / name)
        answers = {
            "How many shapes are there? Answer with one word.": count,
            "Which bin do these go in: north, south, east or west?": BINS[shape],
            "What colour are the shapes? Answer with one word.": colour,
            "Is there a shape in the top row?": "yes" if min(cells) < 4 else "no",
            "Is there a shape in the bottom row?": "yes" if max(cells) >= 12 else "no",
        }
        rows += [{"image": name, "question": one, "answer": answers[one]} for one in list(answers)[:questions]]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def accuracy(completions: list[str], answer: list[str], **_: object) -> list[float]:
    """Whether a reply has the right word. It forgives case, punctuation and digits, which training would soon mend."""
    spelt = {str(number): word for number, word in enumerate(COUNTS, start=1)}
    words = [[word.strip(".,!").lower() for word in text.split()] for text in completions]
    return [
        float(right in {spelt.get(word, word.removesuffix("s")) for word in said})
        for said, right in zip(words, answer, strict=True)
    ]
