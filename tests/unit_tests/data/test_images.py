"""Rows with images, against each model's stock processor."""

import base64
import io
import json
import shutil
import threading
from functools import cache, partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
import yaml
from PIL import Image

from meshtune import UserError
from meshtune.cli import main
from meshtune.components.config.dataset import DatasetConfig, PackedSequenceConfig
from meshtune.components.config.method import RowKind
from meshtune.components.data import pixels
from meshtune.components.data.corpus import load_corpus
from meshtune.components.data.formats.prompts import KeptRow
from meshtune.components.data.images import ImageProcessor, ImageSupport
from meshtune.components.data.prefetch import Prefetcher
from meshtune.components.data.prompts import Prompter
from tests.tiny_vision import _BUILDERS, FAMILIES, image_rows, save_tiny_vlm, stock_inputs
from tests.unit_tests.data import helpers
from tests.unit_tests.data.helpers import assistant, labelled, samples_of, user, write_jsonl

IMAGE = {"type": "image"}
REPLY = assistant("A cat.")
PLAIN = RowKind()


def text(words):
    return {"type": "text", "text": words}


ASKED = user([IMAGE, text("What?")])
ROW = {"messages": [ASKED, REPLY], "images": ["a.png"]}


@cache
def stock(family="qwen2_5_vl"):
    processor = _BUILDERS[family]()[1]
    processor.tokenizer.chat_template = processor.chat_template
    return processor


def support_of(processor):
    return ImageSupport(partial(ImageProcessor, processor))


def noise(seed, size=(24, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), dtype=np.uint8))


@pytest.fixture
def folder(tmp_path):
    for seed, (name, size) in enumerate({"a": (24, 16), "b": (24, 16), "wide": (48, 16)}.items()):
        noise(seed, size).save(tmp_path / f"{name}.png")
    return tmp_path


@pytest.fixture
def load(folder):
    def load(rows, processor=None, kind=PLAIN, pack=0, **keys):
        processor = processor or stock()
        path = write_jsonl(folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
        config, packing = DatasetConfig(path=str(path), **keys), PackedSequenceConfig(packed_sequence_size=pack)
        options = {"tokenizer": processor.tokenizer, "vocab_size": len(processor.tokenizer), "seed": 0, "kind": kind}
        return load_corpus([config], [], packing, **options, image_support=support_of(processor), units=4)

    return load


def content(corpus):
    return [(one.input_ids.tolist(), one.labels.tolist(), one.images) for one in samples_of(corpus.train)]


def assert_as_stock(sample, processor, row):
    expected = stock_inputs(processor, row)
    assert sample.input_ids.tolist() == expected.pop("input_ids")[0].tolist()
    del expected["attention_mask"], expected["labels"]
    torch.testing.assert_close(
        ImageProcessor(processor).inputs(sample.input_ids, sample.images), expected, rtol=0, atol=0
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_labels_and_tensors_are_the_stock_processors(load, folder, family):
    rows, processor = image_rows(folder, 10), stock(family)
    rows.append({"messages": [user([IMAGE]), REPLY], "images": [str(folder / "a.png")]})
    corpus = load(rows, processor)
    assert corpus.has_images
    for row, sample in zip(rows, samples_of(corpus.train), strict=True):
        assert_as_stock(sample, processor, row)
        assert sample.labels.tolist() == stock_inputs(processor, row)["labels"][0].tolist()
        assert [image.path for image in sample.images] == row["images"]
    for sample in samples_of(load(rows, processor, train_on="all").train):
        shown = [processor.decode(sample.input_ids[image.start : image.stop]) for image in sample.images]
        said = "".join(labelled(sample, processor.tokenizer))
        assert all("<" in one for one in shown) and not any(word in said for word in ("image", "vision", "<row"))


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_a_one_off_sample_can_be_extended_by_a_reply(family):
    images, pictures = ImageProcessor(stock(family)), [noise(5), noise(2, (48, 16))]
    ids, placed = images.expand([7, *images.placeholder_ids, 8, *images.placeholder_ids], pictures)
    ids = np.append(ids, [9, 10])
    first, middle, last = map(images.processor.decode, ([7], [8], [9, 10]))
    words = first + images.placeholder + middle + images.placeholder + last
    expected = dict(images.processor(text=[words], images=[pictures], add_special_tokens=False, return_tensors="pt"))
    assert ids.tolist() == expected.pop("input_ids")[0].tolist()
    del expected["attention_mask"]
    torch.testing.assert_close(images.inputs(ids, placed), expected, rtol=0, atol=0)
    with pytest.raises(UserError, match="does not have the tokens"):
        images.inputs(ids[: placed[1].start], placed)


def test_every_form_gives_the_same_sample(load, folder):
    encoded = base64.b64encode((folder / "a.png").read_bytes()).decode()
    parts = [
        {"type": "image", "path": "a.png"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}},
        {"type": "input_image", "image_url": (folder / "a.png").as_uri()},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}},
    ]
    rows = [
        {"messages": [user("What?"), REPLY], "image": "a.png"},
        {"messages": [user([{**IMAGE, "text": None, "index": 0}, text("What?")]), REPLY], "images": ["a.png"]},
        {"messages": [user("<image>What?"), REPLY], "images": ["a.png"]},
        {
            "conversations": [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "A cat."}],
            "image": "a.png",
        },
        {"prompt": [ASKED], "completion": [REPLY], "image": {"path": "a.png", "bytes": None}},
        {"instruction": "<image>What?", "output": "A cat.", "images": ["a.png"]},
        *({"messages": [user([part, text("What?")]), REPLY]} for part in parts),
    ]
    expected = content(load([ROW]))
    for row in rows:
        assert content(load([row])) == expected, row


def test_a_table_names_its_images_with_a_template(load, folder):
    (folder / "tables").mkdir()
    (table := folder / "tables/t.csv").write_text(
        'file,q,a\na.png,What?,A cat.\n,What?,No.\n"[""b.png"", ""a.png""]",So?,Two.\n'
    )
    keys = {"prompt": "{q}", "completion": "{a}", "image_folder": str(folder)}
    one, none, two = content(load(table, image="{file}", **keys))
    assert (
        [one] == content(load([ROW])) and none[2] == () and [Path(it.path).name for it in two[2]] == ["b.png", "a.png"]
    )
    assert content(load(table, image="{file}", limit=1, **keys)) == content(
        load(table, image="./{file}", limit=1, **keys)
    )
    for template, message in (("{photo}", "t.csv:2: the row has no column 'photo'"), ("file", 'write "{file}"')):
        with pytest.raises(UserError, match=message):
            load(table, image=template, **keys)


def pictured_rows(path):
    return [{"prompt": "What?", "completion": "A cat.", "image": Image.open(path)}]


def test_a_dataset_may_hold_its_images(load, folder):
    cells = {
        "prompt": ["What?"],
        "completion": ["A cat."],
        "image": [{"bytes": (folder / "a.png").read_bytes(), "path": "x"}],
    }
    held = datasets.Dataset.from_dict(cells).cast_column("image", datasets.Image())
    held.to_parquet(folder / "held.parquet")
    held.save_to_disk(folder / "saved")
    expected = content(load([ROW]))
    for name in ("held.parquet", "saved"):
        assert content(load(folder / name)) == expected
    (made,) = samples_of(load(folder / "a.png", _target_=f"{__name__}.pictured_rows").train)
    assert_as_stock(made, stock(), ROW | {"images": [folder / "a.png"]})

    (prompt,) = samples_of(load(folder / "held.parquet", kind=RowKind(prompts=True, keeps_cells=True)).train)
    assert KeptRow.loads(prompt.row)[:2] == (
        {**cells, "prompt": "What?", "completion": "A cat.", "image": {"bytes": None, "path": "x"}},
        [user("What?")],
    )
    Path(prompt.images[0].path).unlink()
    assert Path(content(load(folder / "held.parquet"))[0][2][0].path).is_file()


def test_pairs_ratings_prompts_and_single_replies_keep_their_images(load):
    (whole,) = content(load([ROW]))
    pair = {"prompt": [ASKED], "chosen": [REPLY], "rejected": [assistant("A dog.")], "images": ["a.png"]}
    chosen, rejected = content(load([pair], kind=RowKind(pairs=True)))
    assert chosen == whole and rejected[2] == whole[2]
    assert content(load([ROW | {"label": True}], kind=RowKind(rating="label"))) == [whole]
    ((ids, _, images),) = content(
        load([{"prompt": [ASKED], "images": ["a.png"]}], kind=RowKind(prompts=True, keeps_cells=True))
    )
    assert (ids, images) == (whole[0][: np.argmax(np.array(whole[1]) >= 0)], whole[2])
    first, second = content(
        load([{"messages": ROW["messages"] * 2, "images": ["a.png", "b.png"]}], train_on="each_reply")
    )
    assert first == whole and len(set(second[2])) == 2
    sides = [[user([{**IMAGE, "path": name}]), assistant(name)] for name in ("a.png", "b.png")]
    with pytest.raises(UserError, match="do not have the same images"):
        load([{"chosen": sides[0], "rejected": sides[1]}], kind=RowKind(pairs=True))


def test_packs_and_streams_keep_their_images(load):
    rows = [ROW | {"images": [name]} for name in ("a.png", "b.png", "wide.png")]
    packed = load(rows, pack=200)
    assert content(packed) == content(load(rows, streaming=True)) == content(load(rows))
    assert packed.train[0].num_units == 1


@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_a_prompt_is_what_came_before_the_reply(load, folder, family, monkeypatch):
    processor = stock(family)
    samples = samples_of(load([ROW, {"messages": [user("What?"), REPLY]}], processor).train)
    expected = [("What?", sample.input_ids[: sample.prompt_length].tolist(), sample.images) for sample in samples]
    config = DatasetConfig(path=str(folder / "rows.jsonl"))
    support = support_of(processor).with_tower()
    prompter = Prompter(config, processor.tokenizer, processor.chat_template, None, PLAIN, None, support)
    assert prompter.read(folder / "rows.jsonl") == expected
    monkeypatch.chdir(folder)
    assert prompter.prompt([prompter.user_turn("What?", ["a.png"])]) == expected[0]


@pytest.mark.parametrize(
    ("train", "validation"),
    [(["late"], []), (["text", "image"], []), (["image"], ["text"]), (["text"], ["image"]), (["text"], ["text"])],
)
def test_an_image_anywhere_has_all_chats_written_as_the_processor_would(folder, train, validation):
    processor, chat = stock("llava"), {"messages": [user("What?"), REPLY], "images": []}
    rows = {"text": [chat], "image": [ROW], "late": [chat] * 150 + [ROW]}
    sections = [
        [DatasetConfig(path=str(write_jsonl(folder / f"{name}.jsonl", rows[name]))) for name in names]
        for names in (train, validation)
    ]
    options = {"tokenizer": processor.tokenizer, "vocab_size": len(processor.tokenizer), "seed": 0}
    corpus = load_corpus(*sections, PackedSequenceConfig(), **options, image_support=support_of(processor))
    bos, *of_template = stock_inputs(processor, chat)["input_ids"][0].tolist()
    assert bos == processor.tokenizer.bos_token_id and corpus.has_images == ({*train, *validation} != {"text"})
    written = {tuple(sample.input_ids) for sample in samples_of(corpus.parts) if not sample.images}
    assert written == {(*[bos] * corpus.has_images, *of_template)}


def test_a_model_without_a_chat_template_gets_the_placeholder(load):
    (sample,) = samples_of(
        load([{"prompt": "What?", "completion": " A cat.", "image": "a.png"}], chat_template="none").train
    )
    image = f"<|vision_start|>{'<|image_pad|>' * 6}<|vision_end|>"
    assert stock().decode(sample.input_ids) == f"{image}What? A cat.<|im_end|>"
    assert labelled(sample, stock().tokenizer) == [" A cat.<|im_end|>"] and sample.images[0].stop == 8


def test_an_image_token_in_the_text_stays_text(load):
    processor = stock("llava")
    rows = [
        {"messages": [user([text("Is <image> a tag? "), IMAGE]), assistant("<image> is.")], "images": ["a.png"]},
        {"messages": [user("Is <image> a tag?"), REPLY]},
    ]
    samples = samples_of(load(rows, processor).train)
    assert [np.count_nonzero(sample.input_ids == processor.image_token_id) for sample in samples] == [9, 0]
    assert all("Is <image> a tag?" in processor.decode(sample.input_ids) for sample in samples)
    with pytest.raises(UserError, match=r"rows.jsonl:1: the chat has 1 image\(s\), but is written with 3"):
        load(rows, processor, parse_special_tokens=True)


def test_no_length_cuts_an_image(load, caplog):
    rows = [
        {"messages": ROW["messages"] * 2, "images": ["a.png", "wide.png"]},
        {"messages": [user("a"), assistant("b")]},
    ]
    whole, _ = samples_of(load(rows).train)
    second = whole.images[1]
    for length in (second.start, second.start + 1, second.start + 4, second.stop - 1, second.stop):
        sample, _ = samples_of(load(rows, max_length=length).train)
        assert sample.images == whole.images[: 1 + (length == second.stop)]
        for marker in ("<|vision_start|>", "<|vision_end|>"):
            assert stock().decode(sample.input_ids).count(marker) == len(sample.images)
    assert content(load(rows, max_length=whole.prompt_length))[0][2] == ()
    assert "1 of 2 rows are dropped" in caplog.text and "model.processor" in caplog.text


def test_the_fingerprint_and_the_cache_follow_the_pixels(load, folder, tmp_path_factory, monkeypatch):
    rows = [ROW, ROW | {"images": ["b.png"]}, ROW]
    first = load(rows)
    digests = first.train[0].store.digests
    assert digests[0] == digests[2] != digests[1]
    with monkeypatch.context() as patch:
        patch.setattr(pixels, "read_bytes", None)
        assert load(rows).fingerprint == first.fingerprint

    moved = shutil.copytree(folder, tmp_path_factory.mktemp("moved") / "data") / "rows.jsonl"
    assert load(moved).fingerprint == first.fingerprint
    assert samples_of(load(moved).train)[0].images[0].path == str(moved.with_name("a.png"))
    smaller = _BUILDERS["qwen2_5_vl"]()[1]
    smaller.tokenizer, smaller.image_processor.size = stock().tokenizer, {"shortest_edge": 64, "longest_edge": 128}
    assert load(rows, smaller).longest < first.longest

    noise(9).save(folder / "a.png")
    assert load(rows).fingerprint != first.fingerprint
    sample = samples_of(first.train)[0]
    with pytest.raises(UserError, match=r"a\.png' has changed since the data was prepared"):
        ImageProcessor(stock()).inputs(sample.input_ids, sample.images)


def test_images_of_a_known_size_are_not_processed(load, monkeypatch):
    calls, call = [], ImageProcessor._call
    monkeypatch.setattr(ImageProcessor, "_call", lambda *given, **options: calls.append(1) or call(*given, **options))
    load([ROW | {"images": [name]} for name in ("a.png", "b.png", "wide.png", "a.png")])
    assert len(calls) == 2


@pytest.mark.parametrize("ending", ["jpg", "png", "webp", "tiff"])
def test_a_photo_is_turned_upright(load, folder, ending):
    upright = Image.new("RGB", (16, 48), "white")
    upright.paste("black", (0, 0, 16, 16))
    (exif := Image.Exif())[0x0112] = 6
    upright.rotate(90, expand=True).save(folder / f"photo.{ending}", exif=exif)
    (sample,) = samples_of(load([ROW | {"images": [f"photo.{ending}"]}]).train)
    seen = np.asarray(pixels.load(sample.images[0]))
    assert sample.images[0].size == (16, 48) and seen[:12].max() < 20 and seen[20:].min() > 235


@pytest.mark.parametrize(
    ("mode", "value", "ending", "seen"),
    [
        ("RGBA", (0, 0, 0, 0), "png", (255, 255, 255)),
        ("LA", (0, 51), "png", (204, 204, 204)),
        ("I;16", 257 * 100, "png", (100, 100, 100)),
        ("1", 1, "bmp", (255, 255, 255)),
        ("CMYK", (255, 0, 0, 0), "tiff", (0, 255, 255)),
    ],
)
def test_any_mode_becomes_what_a_viewer_shows(mode, value, ending, seen):
    Image.new(mode, (4, 4), value).save(file := io.BytesIO(), ending)
    assert pixels.load(pixels.describe(file.getvalue(), "", ""), file.getvalue()).getpixel((0, 0)) == seen


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"images": ["gone.png"]}, "gone.png' cannot be read: No such file.*dataset.image_folder"),
        ({"images": ["rows.jsonl"]}, "rows.jsonl' is in no format"),
        ({"images": ["cut.jpg"]}, "cut.jpg' cannot be decoded"),
        ({"images": ["."]}, "is not a file"),
        ({"images": ["thin.png"]}, "the model's processor refuses images of 900x2"),
        ({"images": ["data:image/png;base64,abc"]}, "not valid base64"),
        ({"images": ["s3://bucket/a.png"]}, "no http or https URL"),
        ({"images": [7]}, "an image should be a file's path"),
        ({"images": []}, r"1 place\(s\) for an image, but the row lists 0"),
        ({"messages": [user("<image> or <image>?"), REPLY]}, r"2 place\(s\) for an image, but the row lists 1"),
        ({"image": "b.png"}, "both 'images' and 'image' could hold"),
        ({"messages": [user("Draw."), assistant([IMAGE])]}, "turn 2: only a user's turn can hold an image"),
        ({"messages": [user([{"type": "input_audio"}]), REPLY]}, "no audio or video"),
        ({"videos": ["a.mp4"]}, "'videos' is filled. Audio and video cannot"),
    ],
)
def test_a_fault_names_its_row(load, folder, cells, message):
    noise(0, (200, 200)).save(whole := io.BytesIO(), "JPEG")
    (folder / "cut.jpg").write_bytes(whole.getvalue()[:-2000])
    noise(0, (900, 2)).save(folder / "thin.png")
    with pytest.raises(UserError, match=f"^rows.jsonl:2: .*{message}"):
        load([ROW, ROW | cells])


def test_a_processor_that_takes_no_image_at_all_is_blamed_and_not_the_row(load, monkeypatch):
    def refuse(*_, **__):
        raise ValueError("Nested images are not supported.")

    monkeypatch.setattr(type(stock()), "__call__", refuse)
    with pytest.raises(UserError, match=r"^\w+Processor fails even on a blank image.*Nested images"):
        load([ROW])


def test_a_skipped_row_comes_back_with_its_file(load, folder):
    rows = [ROW, ROW | {"images": ["late.png"]}]
    assert len(content(load(rows, skip_broken_rows=True))) == 1
    noise(3).save(folder / "late.png")
    assert len(content(load(rows, skip_broken_rows=True))) == 2


def test_a_text_model_skips_rows_with_images_only_if_asked(load, folder):
    path = write_jsonl(folder / "rows.jsonl", [{"messages": [user("Hi"), REPLY]}, ROW])
    assert not helpers.load(
        path, skip_broken_rows=True, tokenizer=stock().tokenizer, vocab_size=len(stock().tokenizer)
    ).has_images
    assert len(content(load(path, skip_broken_rows=True))) == 2
    with pytest.raises(UserError, match=r"rows.jsonl:2: there is an image. The model takes no images"):
        helpers.load(path)
    with pytest.raises(UserError, match=r"needs a prompt and a reply.*ignore_columns: \[image\]"):
        load([{"text": "A cat.", "image": "a.png"}])


def test_a_processor_that_rewrites_the_text_is_refused():
    images = transformers.SiglipImageProcessorPil(size={"height": 8, "width": 8}, image_seq_length=4)
    processor = ImageProcessor(transformers.PaliGemmaProcessor(images, _BUILDERS["llava"]()[1].tokenizer))
    with pytest.raises(UserError, match="PaliGemmaProcessor does more to a text"):
        processor.expand(processor.placeholder_ids, [noise(0)])


def test_a_url_is_fetched_only_if_allowed(load, folder, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        found, gone = (ROW | {"images": [f"http://127.0.0.1:{server.server_port}/{name}.png"]} for name in ("a", "no"))
        try:
            with pytest.raises(UserError, match=r"rows.jsonl:1: .*dataset.fetch_images: true"):
                load([found])
            assert not asked
            assert content(load([found, found], fetch_images=True)) == content(load([ROW, ROW]))
            assert asked == ["/a.png"]
            with pytest.raises(UserError, match=r"rows.jsonl:2: .*cannot be fetched.*404"):
                load([found, gone], fetch_images=True)
        finally:
            server.shutdown()


def test_donuts_fields_become_tags(load):
    parse = {"gt_parse": {"menu": [{"nm": "Tea", "cnt": 2}, {"nm": "Pie"}], "total": {"text_sequence": "9"}}}
    (sample,) = samples_of(
        load([{"image": "a.png", "ground_truth": json.dumps(parse)}], format="donut", prompt="Read.").train
    )
    tags = "<s_total>9</s_total><s_menu><s_nm>Tea</s_nm><s_cnt>2</s_cnt><sep/><s_nm>Pie</s_nm></s_menu>"
    assert labelled(sample, stock().tokenizer) == [f"{tags}<|im_end|>"] and sample.images


def test_prefetching_runs_ahead_within_its_budget():
    loaded = []

    def load(key):
        loaded.append((key, threading.current_thread() is threading.main_thread()))
        return 1 / key

    def settled():
        for _ in range(10):  # Each load queues the next.
            values._worker.submit(int).result()
        return [key for key, _ in loaded]

    values = Prefetcher(load, lambda _: 1, budget=3, threads=1)
    values.announce(range(1, 9))
    assert settled() == [1, 2, 3]
    for key in range(1, 7):
        assert values[key] == 1 / key and settled()[-1] == min(key + 3, 8) and len(values._held) <= 3
    for keys in ([], [0, 10, 11, 12]):  # 7 and 8 were never asked for, and must not block these.
        values.announce(keys)
    assert settled()[-4:] == [0, 10, 11, 12] and not any(in_main for _, in_main in loaded)
    with pytest.raises(ZeroDivisionError):
        values[0]


def test_images_are_processed_side_by_side_and_each_once(monkeypatch):
    processor, kind = ImageProcessor(stock()), type(stock().image_processor)
    pictures = [Image.new("RGB", (16 + 8 * index, 16), (50 * index, 0, 9)) for index in range(4)]
    samples = [processor.expand(processor.placeholder_ids, [picture]) for picture in pictures]
    expected = [stock().image_processor([picture], return_tensors="pt")["pixel_values"] for picture in pictures]
    processor.inputs(np.zeros(1, np.int64), ())
    together, preprocess = threading.Barrier(4, timeout=20), kind.preprocess
    monkeypatch.setattr(kind, "preprocess", lambda *args, **rest: (together.wait(), preprocess(*args, **rest))[1])

    processor.prefetch(images for _, images in samples)

    for sample, values in zip(samples, expected, strict=True):
        assert torch.equal(processor.inputs(*sample)["pixel_values"], values)
    assert not together.n_waiting and "preprocess" not in vars(stock().image_processor)


def test_the_command_shows_sizes_and_no_placeholders(folder, capsys):
    model = {"pretrained_model_name_or_path": str(save_tiny_vlm("llava", folder / "model"))}
    config = {"model": model, "dataset": {"path": str(write_jsonl(folder / "rows.jsonl", [ROW]))}}
    (folder / "job.yaml").write_text(yaml.safe_dump(config))
    command = ["data", "--config", str(folder / "job.yaml")]
    assert main(command) == 0
    shown = capsys.readouterr().out
    assert f"Image 1: 24x16 pixels, 9 tokens, {folder / 'a.png'}\n" in shown
    assert "[image 1]\nWhat?" in shown and "<image>" not in shown
    with pytest.raises(SystemExit):
        main([*command, "--dump", str(folder / "dump.jsonl")])
    assert "cannot hold the data's images" in capsys.readouterr().err
