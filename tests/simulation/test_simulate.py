import json
import re
import time

import pytest
from click.testing import CliRunner
from confluent_kafka import Consumer, TopicPartition

from ftrl_stream.cli import main


def run(*arguments):
    return CliRunner().invoke(
        main, ["simulate", "--fields", "10", *map(str, arguments)], catch_exceptions=False
    )


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_topic(kafka, topic):
    consumer = Consumer(
        {"bootstrap.servers": kafka.address, "group.id": kafka.name(), "enable.partition.eof": True}
    )
    unfinished = kafka.partitions(topic)
    consumer.assign([TopicPartition(topic, index, 0) for index in range(unfinished)])
    messages = []
    while unfinished:
        message = consumer.poll(30)
        unfinished -= bool(message.error())
        messages += [] if message.error() else [message]
    consumer.close()
    return messages


def to_topics(kafka, impressions, clicks):
    settings = {
        "kafka.bootstrap_servers": kafka.address,
        "impressions.topic": impressions,
        "clicks.topic": clicks,
    }
    return [f"--set={key}={value}" for key, value in settings.items()]


def test_topics_are_created_and_get_the_events_that_files_get(kafka, tmp_path):
    topics = kafka.name(), kafka.name()
    files = tmp_path / "impressions", tmp_path / "clicks"
    run("--events", 3000, "--impressions", files[0], "--clicks", files[1])
    run("--events", 3000, "--partitions", 3, *to_topics(kafka, *topics))

    for topic, file in zip(topics, files, strict=True):
        messages = read_topic(kafka, topic)
        assert sorted(message.value() for message in messages) == sorted(file.read_bytes().splitlines())
        assert {message.partition() for message in messages} == {0, 1, 2}


def test_live_traffic_starts_now_and_is_not_sent_before_its_time(kafka):
    topic, began_ms = kafka.topic(), time.time() * 1000 - 1
    run("--events", 1000, "--live", *to_topics(kafka, topic, kafka.topic()))

    messages = read_topic(kafka, topic)
    assert len(messages) == 1000
    for message in messages:
        assert began_ms <= json.loads(message.value())["timestamp"] <= message.timestamp()[1]


def test_events_that_kafka_refuses_are_a_failure(kafka):
    topic = kafka.topic(config={"max.message.bytes": 100})
    result = run("--events", 10, *to_topics(kafka, topic, kafka.topic()))
    assert result.exit_code == 1
    assert re.search(topic, result.stderr)


def test_the_truth_stands_apart_from_the_labelled_rows(tmp_path):
    run("--events", 500, "--labelled", tmp_path / "rows", "--truth", tmp_path / "truth")

    rows, truth = read_lines(tmp_path / "rows"), read_lines(tmp_path / "truth")
    assert [row["impression_id"] for row in rows] == [line["id"] for line in truth]
    assert {row["click"] for row in rows} == {0, 1}
    assert all(0 < line["probability"] < 1 for line in truth)


@pytest.mark.parametrize(
    "arguments",
    [
        "--labelled kept",
        "--events 1 --impressions kept",
        "--events 1 --impressions kept --clicks kept",
        "--events 1 --impressions kept --clicks other --labelled third",
    ],
)
def test_wrong_usage_is_refused_before_a_file_is_touched(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kept").write_text("precious")
    assert run(*arguments.split()).exit_code == 2
    assert (tmp_path / "kept").read_text() == "precious"


def test_two_names_of_one_file_are_refused_as_outputs(tmp_path):
    outputs = ["--labelled", f"{tmp_path}/a", "--truth", f"{tmp_path}/./a"]
    assert "would overwrite" in run("--events", 10, *outputs).stderr
