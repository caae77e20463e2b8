import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from flyvla.datamodules.vqa.json_files import read_conversations
from flyvla.errors import UserError

TURNS = (("What colour is the café?", "red"), ("How many?", "3"))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pairs")
    (directory / "images").mkdir()
    Image.new("RGB", (8, 6), "red").save(directory / "images" / "a.png")
    return directory


def create_llava_record(turns=TURNS, **fields):
    messages = [
        {"from": role, "value": text} for turn in turns for role, text in zip(("human", "gpt"), turn, strict=False)
    ]
    messages[0]["value"] = "<image>\n" + messages[0]["value"]
    return {"id": 7, "image": "images/a.png", "conversations": messages, **fields}


def create_chat_record(image_item, **fields):
    messages = [
        {"role": "user", "content": [image_item, {"type": "text", "text": TURNS[0][0]}]},
        {"role": "Assistant", "content": [{"type": "text", "text": "red"}]},
        {"role": "user", "content": TURNS[1][0]},
        {"role": "assistant", "content": 3},
    ]
    return {"messages": messages, **fields}


def write_and_read(directory, text):
    (directory / "pairs.json").write_text(text, encoding="utf-8", newline="")
    return read_conversations(directory / "pairs.json", directory)


def test_all_record_formats_and_file_layouts_parse_identically(directory):
    data_url = "data:image/png;base64," + base64.b64encode((directory / "images" / "a.png").read_bytes()).decode()
    records = [
        create_llava_record(),
        create_llava_record(image=["images\\a.png"], messages=None),
        {key.upper(): value for key, value in create_llava_record().items()},
        create_chat_record({"type": "image", "image": str(directory / "images" / "a.png"), "text": None}),
        create_chat_record({"type": "image"}, images=["images/a.png"]),
        create_chat_record({"type": "image_url", "image_url": {"url": data_url}}),
    ]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    for text in (json.dumps(records, indent=2), "\n".join(lines), "\ufeff\r\n" + "\r\n\r\n".join(lines) + "\r\n"):
        actual = [
            (conversation.turns, conversation.load_image().size) for conversation in write_and_read(directory, text)
        ]
        assert actual == [(TURNS, (8, 6))] * len(records)


def test_system_message_and_task_are_preserved(directory):
    record = create_llava_record(task=" Color", attributes=["red"])
    record["conversations"].insert(0, {"from": "system", "value": "Be brief."})
    (conversation,) = write_and_read(directory, json.dumps(record))
    assert (conversation.turns[0].question, conversation.task) == (f"Be brief. {TURNS[0][0]}", "colour")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (create_llava_record(image="b.png"), "b.png does not exist"),
        (create_llava_record(image=None), "references 0 images"),
        (create_llava_record(images=["b.png"]), "references 2 images"),
        (create_llava_record(image="https://example.invalid/a.png"), "HTTP URL"),
        (create_llava_record([("Why?",)]), "ending with an answer"),
        (create_llava_record([("Why?", " ")]), "is empty"),
        (create_llava_record(task="distanse"), 'Did you mean "distance"'),
        (create_llava_record(task="distance"), "distance above 0"),
        (create_llava_record(task="grounding"), "four numbers"),
        (create_chat_record({"type": "video"}), 'content "video"'),
        ({"question": "Why?"}, '"conversations" or "messages"'),
    ],
)
def test_invalid_record_is_reported_with_line_number(directory, record, message):
    with pytest.raises(UserError, match=f"pairs.json, line 3: .*{message}"):
        write_and_read(directory, f"{json.dumps(create_llava_record())}\n\n{json.dumps(record)}")


KEYS = st.sampled_from(["messages", "conversations", "image", "role", "from", "content", "type", "text", "url", "task"])
LEAVES = st.none() | st.integers() | st.sampled_from(["user", "gpt", "text", "image", "images/a.png", "data:,x", ""])


@given(
    st.recursive(LEAVES, lambda children: st.lists(children) | st.dictionaries(KEYS, children)), KEYS, st.integers(0, 2)
)
def test_arbitrary_json_is_parsed_or_raises_user_error(directory, value, key, depth):
    record = create_chat_record({"type": "image"}, image="images/a.png")
    [record, record["messages"][0], record["messages"][0]["content"][0]][depth][key] = value
    for text in (json.dumps(value), json.dumps(record), json.dumps(record)[:-1]):
        try:
            assert all(
                conversation.turns and conversation.load_image() for conversation in write_and_read(directory, text)
            )
        except UserError as error:
            assert "pairs.json" in str(error)


@pytest.mark.parametrize(
    ("task", "answer", "message"),
    [
        ("distance", "30,5 m", "must be in meters"),
        ("distance", "About 1.2 km", "must be in meters"),
        ("distance", "1,200 feet", "must be in meters"),
        ("grounding", "[400, 300, 50, 80]", "right > left"),
    ],
)
def test_reference_that_metric_would_misparse_is_rejected(directory, task, answer, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        write_and_read(directory, json.dumps(create_llava_record([("Where?", answer)], task=task)))


@pytest.mark.parametrize("answer", ["1,200 m", "30.5 meters", "30 m, or 98 ft", "30"])
def test_distances_in_meters_are_accepted(directory, answer):
    assert (
        write_and_read(directory, json.dumps(create_llava_record([("How far?", answer)], task="distance")))[0]
        .turns[0]
        .answer
        == answer
    )
