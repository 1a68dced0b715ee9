"""A script that downloads, compiles and starts workers before its first step, with every cache in its own folder."""

import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path


os.environ.update({name: os.path.abspath("cache") for name in ("HF_HOME", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")})
os.environ["HF_HUB_OFFLINE"] = "0"
# A spawned worker runs this too.
os.makedirs("logs", exist_ok=True)
Path(f"logs/{os.getpid()}").touch()

import safetensors.torch  # noqa: E402
import torch  # noqa: E402


class Hub(BaseHTTPRequestHandler):
    """Serves one file as the Hugging Face Hub does."""

    content = safetensors.torch.save({"rows": torch.ones(8, 100)})

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(self.content).hexdigest())
        self.send_header("Content-Length", len(self.content))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.content)


if __name__ == "__main__":
    server = HTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ.update(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")
    from huggingface_hub import hf_hub_download

    from accelerate import Accelerator

    accelerator = Accelerator()
    rows = safetensors.torch.load_file(hf_hub_download("nobody/rows", "rows.safetensors"))["rows"]
    if accelerator.is_main_process:
        assert torch.compile(lambda values: values.sin() + 1)(torch.zeros(1)).item() == 1
    how = "fork" if accelerator.is_main_process else "spawn"
    (batch,) = torch.utils.data.DataLoader(rows, 8, num_workers=1, multiprocessing_context=how)
    model = torch.nn.Linear(100, 100)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    accelerator.backward(model(batch).sum())
    optimizer.step()
