"""What a row says about its training is honoured or refused, and an error's hint leads to a run that makes sense."""

import pytest
import yaml

from meshtune.components.errors import UserError
from tests.unit_tests.data.helpers import assistant, load, replies_of, system, texts_of, tokens_of, user, write_jsonl

CHAT = [user("Time?"), assistant("Noon.")]
PAIR = {"prompt": "Time?", "completion": "Noon."}


@pytest.fixture
def rows(tmp_path):
    return lambda *rows, **keys: load(write_jsonl(tmp_path / "rows.jsonl", rows), **keys)


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        ("loss", False, True),
        ("train", "false", "True"),
        ("training", False, None),
        ("loss_weight", 0.0, 1.0),
        ("step_loss_mask", 0, 1),
        ("masked", True, False),
        ("label", False, True),
    ],
)
def test_a_flag_against_training_makes_a_reply_context(rows, key, off, on):
    turns = [user("1?"), assistant("One", **{key: off}), user("2?"), assistant("Two", **{key: on})]
    assert replies_of(rows(turns)) == [["Two<|im_end|>"]]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": CHAT, "label": False}, "the column 'label' is 'false', which marks a reply to avoid"),
        ({**PAIR, "Label": "FALSE"}, "the column 'Label' is 'FALSE'"),
        ({"instruction": "a", "output": "b", "kto_tag": False}, "the column 'kto_tag'"),
        ({**PAIR, "label": 0}, "the column 'label' is '0'"),
        ({"messages": CHAT, "images": ["cat.png"]}, "The model takes no images"),
        ({**PAIR, "image": {"path": "cat.png"}}, "The model takes no images"),
        ({"text": "Hear this.", "audio": "a.wav"}, "the column 'audio' is filled"),
    ],
)
def test_verdicts_and_media_are_refused_unless_their_column_is_ignored(rows, row, cause):
    *others, column = row
    with pytest.raises(UserError, match=rf"^rows.jsonl:1: .*{cause}.*dataset.ignore_columns: \[{column}\]"):
        rows(row)
    assert tokens_of(rows(row, ignore_columns=[column])) == tokens_of(rows({key: row[key] for key in others}))


@pytest.mark.parametrize(
    ("data", "keys"),
    [
        ([{"messages": CHAT, "label": True, "images": []}, {"messages": CHAT, "label": 1, "images": None}], {}),
        ([{**PAIR, "label": label} for label in (0, 1, 2)], {}),
        ([{"text": "Dull film.", "label": 0}], {}),
        ([{"q": "Is it?", "label": False}], {"prompt": "{q}", "completion": "{label}"}),
        ([{"q": "Dull film.", "label": 0, "name": "bad"}], {"prompt": "{q}", "completion": "{name}"}),
        ([{"q": "Draw it.", "image": "cat.png"}], {"prompt": "{q}", "completion": "{image}"}),
    ],
)
def test_columns_of_those_names_that_mean_something_else(rows, data, keys):
    assert len(tokens_of(rows(*data, **keys))) == len(data)


def test_skipping_leaves_out_the_rejected_replies(rows):
    corpus = rows({**PAIR, "label": True}, {"prompt": "a", "completion": "b", "label": False}, skip_broken_rows=True)
    assert replies_of(corpus) == [["Noon.<|im_end|>"]]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ([user("a", images=["cat.png"]), CHAT[1]], "turn 1: the turn has 'images'. Make each image a part"),
        ([user([{"inlineData": {"mimeType": "image/png"}}]), CHAT[1]], "turn 1: only text"),
        (
            [user([{"type": "tool_result", "content": [{"type": "image", "source": {}}]}]), CHAT[1]],
            "turn 1: only a user's",
        ),
        ([CHAT[0], assistant("a", train_detail=[{"begin_offset": 0}])], "turn 2: 'train_detail' trains a part"),
        ([CHAT[0], assistant([{"type": "text", "text": "a", "train": False}])], "turn 2: a part .* is flagged"),
        ([CHAT[0], assistant("a", loss_scale=2)], "turn 2: 'loss_scale' must be 0 or 1"),
        ({"prompt": "a", "completion": ["b", "c"]}, "the column 'completion' should be text, but is the list"),
        ({"text": CHAT}, "the column 'text' holds turns"),
        ({"prompt": '[{"role": "user", "content": "cut o', "completion": "b"}, "the column 'prompt' is not valid JSON"),
    ],
)
def test_what_cannot_be_honoured_is_refused(rows, row, cause):
    with pytest.raises(UserError, match=f"^rows.jsonl:1: {cause}"):
        rows(row)


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"prompt": "a", "completion": {"b": 1}}, "in the column 'completion', which is trained as JSON text"),
        ({**PAIR, "weight": 0.5}, "have a 'weight' other than 1"),
        ([user("a", train=True), CHAT[1]], "flag a turn that is no reply for training"),
        ({"text": "A title", "chat": CHAT}, "the column 'chat' holds a chat, but the rows are read as text"),
    ],
)
def test_what_may_be_meant_otherwise_is_a_warning(rows, caplog, row, warning):
    rows(row)
    assert [record.levelname for record in caplog.records if warning in record.message] == ["WARNING"]


@pytest.mark.parametrize("reply", ['[{"text": "Paris"}]', '[{"role": "CEO", "name": "Ann"}]', '{"a": 1}', "[{'a"])
def test_json_that_is_the_reply_stays_as_it_is(rows, caplog, reply):
    assert replies_of(rows({"prompt": "a", "completion": reply})) == [[f"{reply}<|im_end|>"]]
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("keys", [{}, {"system": "{system}"}])
def test_a_system_column_of_parts(rows, keys):
    parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief.", "cache_control": {}}]
    assert tokens_of(rows({"system": parts, **PAIR}, **keys)) == tokens_of(rows([system("Be brief."), *CHAT]))


def test_a_system_column_that_is_a_turn(rows):
    assert tokens_of(rows({"system": system("Be brief."), **PAIR})) == tokens_of(rows([system("Be brief."), *CHAT]))


def test_tools_beside_a_plain_prompt_are_shown(rows):
    tools = [{"name": "clock"}]
    assert texts_of(rows({**PAIR, "tools": tools})) == texts_of(rows({"messages": CHAT, "tools": tools}))


@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks", "loss_mask"])
def test_a_mask_on_tokenized_rows(rows, mask):
    assert tokens_of(rows({"input_ids": [1, 2, 3], mask: [0, False, 1]})) == [([1, 2, 3], [-100, -100, 3])]


@pytest.mark.parametrize(
    "row",
    [
        {"id": 7, "answer": "Noon.", "question": "Time?"},
        {"Unnamed: 0": 0, "ticket_id": 3, "meta": {"a": 1}, "asked": "Time?", "said": "Noon."},
        {"prompt": "Time?", "rejected": "Dunno.", "chosen": "Noon."},
        {"prompt": CHAT[:1], "rejected": [assistant("Dunno.")], "chosen": CHAT[1:]},
        {"rejected": [CHAT[0], assistant("Dunno.")], "chosen": CHAT},
        {"input": CHAT[:1], "ideal": "Noon."},
    ],
)
def test_following_the_hint_trains_the_reply(rows, row):
    with pytest.raises(UserError, match="no format fits") as refusal:
        rows(row)
    hint = yaml.safe_load(str(refusal.value).partition("for example:\n")[2].partition("\nor,")[0])
    assert tokens_of(rows(row, **hint["dataset"])) == tokens_of(rows(CHAT))


def test_a_turn_per_row_gets_no_templates_as_a_hint(rows):
    with pytest.raises(UserError, match="Each row is a single turn") as refusal:
        rows(*CHAT)
    assert "{role}" not in str(refusal.value)


@pytest.mark.parametrize(("good", "bad", "offered"), [(9, 1, True), (30, 10, True), (0, 1, False), (5, 300, False)])
def test_skipping_is_offered_only_for_stray_faults(rows, good, bad, offered):
    broken = [[user("a"), {"role": "elf", "content": "b"}]]
    with pytest.raises(UserError, match=r"^rows.jsonl:1: turn 2: the role 'elf'") as refusal:
        rows(*broken, *[CHAT] * good, *broken * (bad - 1))
    assert ("skip_broken_rows" in str(refusal.value)) == offered
