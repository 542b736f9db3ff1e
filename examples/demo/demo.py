"""Teach SmolLM2-135M-Instruct to turn café orders into JSON, and show its answers before and after."""

import json
import random
from pathlib import Path

import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import meshtune

FOLDER = Path("runs/demo")
SYSTEM = "Take the order."
TRAINING_ROWS, UNSEEN_ROWS = 320, 6

DRINKS = ["latte", "mocha", "tea", "espresso", "cappuccino", "lemonade", "smoothie", "americano"]
SIZES = {"small": "S", "little": "S", "medium": "M", "regular": "M", "large": "L", "big": "L"}
COUNTS = {"one": 1, "two": 2, "three": 3, "four": 4, "five": 5, "a couple of": 2, "half a dozen": 6}
NAMES = ["Ana", "Ben", "Chen", "Dara", "Eli", "Farah", "Gus", "Hana", "Ivan", "June", "Kofi", "Lena"]
PHRASINGS = [
    "Hi, {drinks} for {name}, please.",
    "This is {name}. Could I get {drinks}?",
    "{name} would like {drinks}.",
    "Can you make {drinks}? The name is {name}.",
    "I'll have {drinks}, under {name}.",
]


def make_orders(count: int) -> list[dict[str, str]]:
    """Made-up orders, no two of which have the same answer."""
    generator = random.Random(0)
    orders: dict[str, str] = {}
    while len(orders) < count:
        drink, size, amount, name = (generator.choice(list(choices)) for choices in (DRINKS, SIZES, COUNTS, NAMES))
        drinks = f"{amount} {size} {drink}{'s' if COUNTS[amount] > 1 else ''}"
        answer = json.dumps({"name": name, "drink": drink, "size": SIZES[size], "count": COUNTS[amount]})
        orders[answer] = generator.choice(PHRASINGS).format(drinks=drinks, name=name)
    return [{"prompt": prompt, "completion": answer} for answer, prompt in orders.items()]


def answers(model_name: str, orders: list[dict[str, str]]) -> list[str]:
    """Greedy answers from stock transformers."""
    tokenizer = AutoTokenizer.from_pretrained(model_name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype="float32")
    chats = [[{"role": "system", "content": SYSTEM}, {"role": "user", "content": row["prompt"]}] for row in orders]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=40, do_sample=False)
    return tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    transformers.logging.disable_progress_bar()
    orders = make_orders(TRAINING_ROWS + UNSEEN_ROWS)
    training, unseen = orders[:TRAINING_ROWS], orders[TRAINING_ROWS:]
    FOLDER.mkdir(parents=True, exist_ok=True)
    data = FOLDER / "orders.jsonl"
    data.write_text("".join(json.dumps(order) + "\n" for order in training))

    overrides = [f"dataset.path={data}", f"dataset.system={SYSTEM}", f"output_dir={FOLDER}", "overwrite=true"]
    overrides += ["step_scheduler.global_batch_size=8", "checkpoint.enabled=false"]
    config = meshtune.load_config("smollm2_cpu", overrides)
    recipe = meshtune.FinetuneRecipe(config)
    recipe.setup()
    recipe.run_train_validation_loop()

    before = answers(config.model.pretrained_model_name_or_path, unseen)
    after = answers(str(FOLDER / "final"), unseen)
    for order, old, new in zip(unseen, before, after, strict=True):
        print(f"\norder:  {order['prompt']}\nbefore: {' '.join(old.split())[:100]}\nafter:  {new}")
    right = [sum(a == order["completion"] for a, order in zip(found, unseen, strict=True)) for found in (before, after)]
    print(f"\nExactly right on {len(unseen)} unseen orders: {right[0]} before, {right[1]} after.")


if __name__ == "__main__":
    main()
