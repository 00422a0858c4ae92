"""Backbones by their id, and shared models, against a stand-in for the Hub on this machine."""

import base64
import hashlib
import json
import re
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
import torch
import transformers as tf
from helpers import colour_images, free_port
from huggingface_hub import constants
from PIL import Image

import bayes_transfer as bt


class Hub(BaseHTTPRequestHandler):
    """As much of the Hub's HTTP API as uploads and downloads use."""

    def answer(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def target(self):
        path = unquote(urlsplit(self.path).path)
        name, action, rest = re.match(
            r"(?:/api/models)?/([^/]+/[^/]+)/?([^/]*)/?(.*)", path
        ).groups()
        files = self.server.repositories.get(name)
        return name, action, rest, files, hashlib.sha1(repr(files).encode()).hexdigest()

    def do_GET(self):
        name, action, rest, files, commit = self.target()
        if files is None:
            return self.answer({}, 404, X_Error_Code="RepoNotFound")
        if action == "tree":
            return self.answer(
                [
                    {"type": "file", "path": k, "size": len(v), "oid": hashlib.sha1(v).hexdigest()}
                    for k, v in files.items()
                ]
            )
        if action != "resolve":
            return self.answer(
                {"id": name, "sha": commit, "siblings": [{"rfilename": k} for k in files]}
            )
        if (content := files.get(rest.partition("/")[2])) is None:
            return self.answer({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        return self.answer(content, X_Repo_Commit=commit, ETag=hashlib.sha1(content).hexdigest())

    do_HEAD = do_GET

    def do_POST(self):
        body, here = self.rfile.read(int(self.headers["Content-Length"])), constants.ENDPOINT
        if self.path == "/api/validate-yaml":
            return self.answer({})
        if self.path == "/api/repos/create":
            self.server.created.append(asked := json.loads(body))
            self.server.repositories.setdefault(
                name := f"{asked['organization']}/{asked['name']}", {}
            )
            return self.answer({"url": f"{here}/{name}"})
        name, action, _, files, commit = self.target()
        if action == "preupload":
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            return self.answer({"files": [each | plain for each in json.loads(body)["files"]]})
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        return self.answer({"commitUrl": f"{here}/{name}/commit/{commit}", "commitOid": commit})


def point_at(port, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", here := f"http://127.0.0.1:{port}")
    template = here + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_TOKEN", "not-a-token")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    settings = {
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repositories, server.created = {}, []
        point_at(server.server_port, monkeypatch)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def files_of(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


TOKENS = {
    "hidden_size": 16,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
MODELS = {
    "vit": lambda: tf.ViTForImageClassification(tf.ViTConfig(intermediate_size=32, **TOKENS)),
    "dinov2": lambda: tf.Dinov2Model(tf.Dinov2Config(**TOKENS)),
    "siglip": lambda: tf.SiglipVisionModel(tf.SiglipVisionConfig(intermediate_size=32, **TOKENS)),
    "resnet": lambda: tf.ResNetForImageClassification(
        tf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 16, 32], depths=[1] * 4)
    ),
}


def published(kind, hub):
    torch.manual_seed(0)
    processor = tf.ViTImageProcessor(
        do_resize=False, image_mean=[0.2, 0.5, 0.6], image_std=[0.3, 0.4, 0.5]
    )
    for each in (net := MODELS[kind]().eval(), processor):
        each.save_pretrained("upload")
    hub.repositories["maker/net"] = files_of("upload") | {
        "README.md": b"---\nlicense: cc-by-nc-4.0\n---\n"
    }
    return net, processor


@pytest.mark.parametrize("kind", MODELS)
def test_a_transformers_backbone_gives_its_own_librarys_features(kind, hub):
    net, processor = published(kind, hub)
    image = np.random.default_rng(0).integers(0, 255, (32, 32, 3), np.uint8)
    with torch.no_grad():
        theirs = net.base_model(**processor(Image.fromarray(image), return_tensors="pt"))
        ours = (
            bt.FeatureExtractor("maker/net")
            .eval()
            .feature_groups(torch.tensor(image).permute(2, 0, 1)[None].float())
        )
    wanted = theirs.last_hidden_state[:, 0] if kind == "vit" else theirs.pooler_output.flatten(1)
    torch.testing.assert_close(ours["plain"], wanted, atol=1e-4, rtol=1e-4)
    assert "mean2" in ours
    model = bt.fit(colour_images(6, 0), backbone="maker/net", image_size=32, method="head")
    model.save_pretrained("shared")
    hub.repositories.clear()
    np.testing.assert_allclose(
        bt.load("shared").predict(image).probs, model.predict(image).probs, atol=1e-5
    )
    assert r"cc\-by\-nc" in Path("shared/README.md").read_text()


@pytest.mark.parametrize("name", ["maker/net", "hf-hub:maker/net"])
def test_a_timm_backbone_by_its_id(name, hub, small_timm):
    hub.repositories["maker/net"] = files_of(small_timm.removeprefix("local-dir:"))
    pixels = 255 * torch.rand(2, 3, 32, 32, generator=torch.Generator())
    ours, wanted = (
        bt.FeatureExtractor(each).eval().feature_groups(pixels) for each in (name, small_timm)
    )
    torch.testing.assert_close(ours, wanted)


def test_the_error_tells_a_name_from_code_a_library_and_the_network(hub, monkeypatch):
    with pytest.raises(ValueError, match="has no model 'maker/absent'"):
        bt.FeatureExtractor("maker/absent")
    config = {"model_type": "own", "auto_map": {"AutoModel": "code.Net"}}
    hub.repositories["maker/own"] = {"config.json": json.dumps(config).encode(), "code.py": b"1/0"}
    with pytest.raises(ValueError, match="no remote code"):
        bt.FeatureExtractor("maker/own")
    published("vit", hub)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="pip install transformers"):
        bt.FeatureExtractor("maker/net")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    point_at(free_port(), monkeypatch)
    with pytest.raises(OSError, match="cannot be reached"):
        bt.FeatureExtractor("maker/other")


@pytest.fixture(scope="module")
def model(photos, small_timm):
    return bt.fit(photos / "train", backbone=small_timm, image_size=32, method="head")


def test_a_pushed_model_is_private_holds_no_path_and_opens_by_its_id(model, hub, photos):
    assert model.push_to_hub("me/colours", features=True).endswith("/me/colours")
    model.push_to_hub("me/colours")
    files, asked = hub.repositories["me/colours"], hub.created[0]
    assert asked.get("private") or asked["visibility"] == "private"
    assert not any(name.startswith("features") for name in files)
    assert not any(
        word in content for content in files.values() for word in (b"000.png", bytes(photos))
    )
    assert all(
        word in files["README.md"]
        for word in (b"blue, green", b"cross-validation", b"licence", b"Limits")
    )
    images = colour_images(2, 7)[0]
    np.testing.assert_allclose(
        bt.load("me/colours").predict(images).probs, model.predict(images).probs, atol=1e-6
    )
    with pytest.raises(FileNotFoundError, match="no folder here.*has no model"):
        bt.load("me/absent")


def test_a_zip_is_one_file_and_replaces_nothing_else(model, tmp_path):
    for _ in range(2):
        model.save(file := tmp_path / "m.zip")
    assert list(tmp_path.iterdir()) == [file] and file.is_file()
    assert bt.load(file).audit().equals(model.audit())
    assert len(bt.load(file).update(colour_images(1, 8)).audit()) == 27
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match="damaged"):
        bt.load(file)
    with zipfile.ZipFile(photos := tmp_path / "photos.zip", "w") as archive:
        archive.writestr("a.jpg", "a photo")
    with pytest.raises(FileExistsError, match="would be lost"):
        model.save(photos)
