"""Made-up run folders, and reading a report back."""

import json
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import yaml


def write_run(folder, losses, **config):
    folder.mkdir(parents=True)
    keys = {"output_dir": str(folder), "model": {"pretrained_model_name_or_path": "m"}, "dataset": {"path": "rows.csv"}}
    (folder / "config.yaml").write_text(yaml.safe_dump(keys | config))
    lines = (json.dumps({"step": step, "loss": loss}) + "\n" for step, loss in enumerate(losses, start=1))
    (folder / "metrics.jsonl").write_text("".join(lines))
    return folder


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self._builder = TreeBuilder()
        self.feed(path.read_text(encoding="utf-8"))
        self.root = self._builder.close()

    def handle_starttag(self, tag, attributes):
        self._builder.start(tag, dict(attributes))
        if tag == "meta":
            self._builder.end(tag)

    def handle_endtag(self, tag):
        self._builder.end(tag)

    def handle_data(self, data):
        self._builder.data(data)

    def texts(self, path):
        return ["".join(element.itertext()) for element in self.root.findall(path)]

    def table(self, selector):
        return [["".join(cell.itertext()) for cell in row] for row in self.root.findall(f".//table[{selector}]/tr")]

    def curves(self, key):
        """For each run, the (first step, last step, text) of each reading."""
        groups = self.root.findall(f".//figure[@data-metric='{key}']//g")
        return [json.loads(group.get("data-readings")) for group in groups]
