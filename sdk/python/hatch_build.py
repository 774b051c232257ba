"""Generates `sandboxd.v1` from the repository's protos. A source distribution holds the result already."""

from importlib.resources import files
from pathlib import Path

from google.rpc import status_pb2
from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class GenerateStubs(BuildHookInterface):
    def initialize(self, version, build_data):
        root = Path(self.root).resolve()
        if (root / "PKG-INFO").exists():
            return
        protos = root.parent.parent / "proto"
        sources = sorted(map(str, protos.glob("sandboxd/v1/*.proto")))
        if not sources:
            raise RuntimeError(f"{protos} has no protos: build from a checkout of the whole repository")
        for stale in root.glob("src/sandboxd/v1/*_pb2*"):
            stale.unlink()
        outputs = [f"--{kind}_out={root / 'src'}" for kind in ("python", "pyi", "grpc_python")]
        # googleapis-common-protos has each .proto beside the module that was made from it.
        google_rpc = Path(status_pb2.__file__).parent
        includes = [f"-Igoogle/rpc={google_rpc}", f"-I{files('grpc_tools') / '_proto'}", f"-I{protos}"]
        if protoc.main(["protoc", *includes, *outputs, *sources]):
            raise RuntimeError("protoc failed")
