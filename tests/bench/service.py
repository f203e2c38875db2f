"""The service against plain TCP, cp, llm-compressor, and itself at ten times the size."""

import contextlib
import functools
import shutil
import socket
import statistics
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from commit_rate import start_replica
from kernel_speeds import matrix
from safetensors import safe_open
from safetensors.torch import save_file
from timing import Line, NotRunError, race, require, seconds

import quantd

CHUNK = 1 << 20
LARGE, SMALL = (2048, 12_800), (100, 512)  # 20 of one are 10,240 of the other: 1.05 GB.


@contextlib.contextmanager
def served():
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        store = f"sqlite:{folder}/store.db"
        yield quantd.connect(start_replica(stack, Path(folder, "log"), store))


def over_tcp(batches):
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def receive():
            buffer = bytearray(CHUNK)
            with listener.accept()[0] as connection:
                while connection.recv_into(buffer):
                    pass

        receiver = threading.Thread(target=receive)
        receiver.start()
        with socket.create_connection(listener.getsockname()) as connection:
            for batch in batches:
                connection.sendall(batch.view(torch.uint8).numpy())
        receiver.join()


def wire(options):
    x = matrix(torch.bfloat16).view(-1, 4096)
    batches = x.split(2048) * 16
    with served() as client:
        session = client.session()

        def ours():
            with session.writer(raw=True) as writer:
                for batch in batches:
                    writer.observe("a", batch)

        peers = {"plain TCP": lambda: over_tcp(batches)}
        yield race("Raw activations, 1.9 GB", ours, peers, 0.7, options.rounds, timer=seconds)
        got = session.statistics("a")
        require(got.rows[0] == 16 * len(x) * options.rounds, "rows")
        require((got.max == x.amax(0).float().numpy()).all(), "ranges")


def writers(options):
    batch = matrix(torch.bfloat16, (64, 1024))
    with served() as client:

        def crowd(count):
            session = client.session()

            def write(_):
                with session.writer(raw=True) as writer:
                    for _ in range(200):
                        writer.observe("a", batch)

            with ThreadPoolExecutor(count) as pool:
                list(pool.map(write, range(count)))
            require(session.statistics("a").rows[0] == count * 200 * len(batch), "rows")

        peers = {"4, by batch": lambda: crowd(4)}
        yield race("40 writers", lambda: crowd(40), peers, 0.9, options.rounds, 10, seconds)


def checkpoint(folder, count, shape):
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    values = matrix(torch.bfloat16).flatten()
    size = shape[0] * shape[1]
    tensors = {
        f"layers.{i}.proj.weight": values[i : i + size].view(shape).clone() for i in range(count)
    }
    save_file(tensors, folder / "model.safetensors")
    subprocess.run(["sync"], check=True)
    return folder


class Process:
    """A whole run of a program that writes `output`. `peak` is its resident memory, in MB."""

    def __init__(self, output, *command):
        self.output, self._command = output, command
        self._peaks = []

    def __call__(self):
        shutil.rmtree(self.output, ignore_errors=True)
        self.output.unlink(missing_ok=True)
        subprocess.run(["sync"], check=True)
        # A child of this process would count this one's memory as its own.
        with tempfile.NamedTemporaryFile("r") as figures:
            command = ["time", "-f", "%M", "-o", figures.name, *self._command]
            taken = seconds(lambda: subprocess.run(command, check=True, capture_output=True))
            self._peaks.append(int(figures.read()) * 1024 / 1e6)
        return taken

    @property
    def peak(self):
        return statistics.median(self._peaks)


def quantctl(source, preset):
    output = source.with_name(f"{source.name}-{preset}")
    return Process(
        output,
        "quantctl",
        "quantize",
        source,
        "-o",
        output,
        "--recipe",
        preset,
        "--backend",
        "cpu",
        "-q",
    )


def race_processes(options, name, ours, peers, goal, weight=1):
    return race(name, ours, peers, goal, options.rounds, weight, timer=lambda process: process())


def whole_checkpoint(options):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        large = checkpoint(folder / "large", 20, LARGE)
        script = 'cp -r --reflink=never "$0" "$1" && sync "$1"/* "$1"'
        copy = Process(folder / "copy", "sh", "-c", script, large, folder / "copy")
        for preset in ("fp8", "w4a16"):
            yield race_processes(
                options,
                f"1 GB to {preset}",
                quantctl(large, preset),
                {"cp, with a sync": copy},
                0.9,
            )
        ours = quantctl(large, "fp8")
        small = quantctl(checkpoint(folder / "small", 10_240, SMALL), "fp8")
        yield race_processes(options, "10,240 small layers", small, {"20 large ones": ours}, 0.6)
        tenth = quantctl(checkpoint(folder / "tenth", 4, (LARGE[0] // 2, LARGE[1])), "fp8")
        yield race_processes(options, "1 GB", ours, {"0.1 GB, by bytes": tenth}, 0.9, 10)
        yield Line(
            "1 GB, memory", "0.1 GB", ours.peak, tenth.peak, tenth.peak / ours.peak, 0.9, "MB"
        )


def first_layer(folder, role):
    with safe_open(folder / "model.safetensors", "pt") as file:
        return file.get_tensor(f"layers.0.proj.{role}").float()


def against_llm_compressor(options):
    if not options.peer_python.exists():
        raise NotRunError("llm-compressor is not installed")
    with tempfile.TemporaryDirectory() as name:
        source, output = checkpoint(Path(name, "large"), 20, LARGE), Path(name, "peer")
        script = Path(__file__).with_name("peer_checkpoint.py")
        for preset in ("fp8", "w4a16"):
            ours = quantctl(source, preset)
            # Isolated, or transformers would take kernels.py for its own package of that name.
            peer = Process(output, options.peer_python, "-I", script, source, output, preset)
            yield race_processes(options, f"1 GB to {preset}", ours, {"llm-compressor": peer}, 10)
            ratio = peer.peak / ours.peak
            yield Line(
                f"1 GB to {preset}, memory", "llm-compressor", ours.peak, peer.peak, ratio, 4, "MB"
            )
            scales = functools.partial(first_layer, role="weight_scale")
            # Our w4a16 fits its scales to 7 or -8, and theirs to 7.5.
            require(
                torch.allclose(
                    scales(ours.output), scales(output), rtol=0.01 if preset == "fp8" else 0.09
                ),
                preset,
            )


SUITES = {
    "wire": wire,
    "writers": writers,
    "checkpoint": whole_checkpoint,
    "llm-compressor": against_llm_compressor,
}
