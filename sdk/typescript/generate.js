// Generates src/generated from the repository's protos and the two of Google's that describe errors.
// It also copies the licence in, for the package.

import { execFileSync } from "node:child_process";
import { cpSync, mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

cpSync("../../LICENSE", "LICENSE");
const protos = mkdtempSync(join(tmpdir(), "sandboxd-protos-"));
try {
  cpSync("../../proto/sandboxd", join(protos, "sandboxd"), { recursive: true });
  for (const file of ["google/rpc/status.proto", "google/rpc/error_details.proto"]) {
    cpSync(join("node_modules/google-proto-files", file), join(protos, file));
  }
  const plugin = { local: "protoc-gen-es", out: "src/generated", opt: "target=ts,import_extension=js" };
  const template = JSON.stringify({ version: "v2", clean: true, plugins: [plugin] });
  execFileSync("buf", ["generate", protos, "--template", template], { stdio: "inherit" });
} finally {
  rmSync(protos, { recursive: true });
}
