"""Teach SmolVLM-256M-Instruct to count and sort shapes, and show its accuracy on unseen pictures before and after."""

from pathlib import Path

import shapes
import transformers
from transformers import AutoModelForImageTextToText, AutoProcessor

import meshtune

FOLDER = Path("runs/demo-images")
TRAINING_PICTURES, UNSEEN_PICTURES, QUESTIONS = 96, 32, 3


def stock_answer(folder: Path, image: Path, question: str) -> str:
    processor = AutoProcessor.from_pretrained(folder, backend="pil")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
    chat = [{"role": "user", "content": [{"type": "image", "path": str(image)}, {"type": "text", "text": question}]}]
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    reply = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(reply, skip_special_tokens=True).strip()


def main() -> None:
    transformers.logging.disable_progress_bar()
    data = FOLDER / "data"
    shapes.write_questions(data / "train.jsonl", TRAINING_PICTURES, QUESTIONS, seed=0)
    unseen = shapes.write_questions(data / "unseen.jsonl", UNSEEN_PICTURES, QUESTIONS, seed=1)
    overrides = [f"dataset.path={data / 'train.jsonl'}", f"validation_dataset.path={data / 'unseen.jsonl'}"]
    overrides += ["dataset.prompt='{question}'", "dataset.completion='{answer}'"]
    # Unshuffled, a picture's questions are in one step, which encodes it once.
    overrides += ["dataset.shuffle=false", f"step_scheduler.global_batch_size={4 * QUESTIONS}"]
    overrides += [f"evaluation.metrics=[{shapes.__file__}:accuracy]", "generation.max_new_tokens=12"]
    overrides += [f"output_dir={FOLDER / 'run'}", "overwrite=true", "checkpoint.enabled=false"]
    run = meshtune.train("smolvlm_cpu", overrides)

    before, *_, after = (line["val_accuracy"] for line in run.metrics if "val_accuracy" in line)
    print(f"\nRight on {len(unseen)} questions about unseen pictures: {before:.0%} before, {after:.0%} after.")
    row = unseen[0]
    answer = stock_answer(FOLDER / "run" / "final", data / row["image"], row["question"])
    print(f"Stock transformers, on {data / row['image']}: {row['question']} {answer} (right: {row['answer']})")


if __name__ == "__main__":
    main()
