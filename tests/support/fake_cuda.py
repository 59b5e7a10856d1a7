"""Stands in for `torch.cuda`, with these rules from CUDA's and PyTorch's documentation and source.

- Kernels, and copies to pinned memory, run later and in order. A copy to other memory waits for them.
- A stream that PyTorch makes does not wait for the default one.
- Each thread has a current device, at first 0, and a runtime call opens a context on it.
- A failed call leaves an error with its thread, which that thread's next kernel reports.
- While one thread captures a graph, no other may query or wait for an event, or unpin memory.
- Each device has a generator. Until CUDA is initialized, PyTorch queues what is set, and seeds come last.

It shows that reknit keeps these rules, and nothing about a real device.
"""

import threading
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import torch

SUCCESS, OUT_OF_MEMORY = 0, 2


class _Thread(threading.local):
    device = 0
    error = SUCCESS
    stream = None


class FakeCuda:
    def __init__(self, monkeypatch, count=4):
        self.contexts = set()
        self.pinned = {}
        self.refuses_to_pin = False
        self.registrations = 0
        self.broken_captures = []
        self.waits = 0
        self._monkeypatch = monkeypatch
        self._count = count
        self._thread = _Thread()
        self._queue = []
        self._capturer = None
        self.restart()
        runtime = SimpleNamespace(
            cudaHostRegister=self._register,
            cudaHostUnregister=self._unregister,
            cudaError=SimpleNamespace(success=SUCCESS),
            cudaGetErrorString={OUT_OF_MEMORY: "out of memory"}.get,
        )
        for name, value in {
            "is_available": lambda: True,
            "is_initialized": lambda: self._is_initialized,
            "init": self._init,
            "current_device": lambda: self._thread.device,
            "set_device": lambda index: setattr(self._thread, "device", index),
            "current_stream": lambda device: None,
            "device": self._device,
            "synchronize": self._synchronize,
            "manual_seed_all": self._seed_all,
            "cudart": lambda: runtime,
            "Event": self._event,
            "Stream": lambda index: SimpleNamespace(synchronize=lambda: None),
            "stream": self._stream,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)

    def restart(self, seed=0):
        """Begin again as a new process would, whose script has set a seed."""
        self._is_initialized, self._thread.device = False, 0
        self._monkeypatch.setattr(torch.cuda, "default_generators", ())
        self._seed_all(seed)

    def tensor(self, values, index):
        self._init()
        self.contexts.add(index)
        fake = self

        class OnGpu(torch.Tensor):
            is_cuda, is_cpu, device = True, False, torch.device("cuda", index)

            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                if function is torch.Tensor.to:
                    return fake._copy(torch.full(args[0].shape, torch.nan), args[0], is_queued=True)
                if function is torch.Tensor.copy_ and not isinstance(args[0], cls):
                    return fake._copy(*args, kwargs["non_blocking"] and fake._is_pinned(args[0]))
                return super().__torch_function__(function, types, args, kwargs)

        return torch.tensor(values).as_subclass(OnGpu)

    def rand(self, index):
        self._init()
        return torch.rand(3, generator=torch.cuda.default_generators[index]).tolist()

    def launch(self, kernel):
        error, self._thread.error = self._thread.error, SUCCESS
        if error:
            raise RuntimeError("CUDA error: out of memory")
        self._queue.append(kernel)

    def catch_up(self):
        while self._queue:
            self._queue.pop(0)()

    @contextmanager
    def capturing(self):
        self._capturer = threading.get_ident()
        yield
        self._capturer = None

    def _init(self):
        if not self._is_initialized:
            self._is_initialized = True
            torch.cuda.default_generators = tuple(torch.Generator() for _ in range(self._count))
            self._seed_all(self._seed)

    def _seed_all(self, seed):
        self._seed = seed
        for generator in torch.cuda.default_generators:
            generator.manual_seed(seed)

    @contextmanager
    def _device(self, index):
        before, self._thread.device = self._thread.device, index
        yield
        self._thread.device = before

    @contextmanager
    def _stream(self, stream):
        self._thread.stream = stream
        yield
        self._thread.stream = None

    def _synchronize(self, index):
        self.contexts.add(index)
        self.waits += 1
        self.catch_up()

    def _copy(self, target, source, is_queued):
        if self._thread.stream:
            return target.copy_(source.as_subclass(torch.Tensor))
        self.launch(lambda: target.copy_(source.as_subclass(torch.Tensor)))
        if not is_queued:
            self.catch_up()
        return target

    def _is_pinned(self, tensor):
        return any(start <= tensor.data_ptr() < start + size for start, size in self.pinned.items())

    def _register(self, address, nbytes, flags):
        self.contexts.add(self._thread.device)
        self.registrations += 1
        if self.refuses_to_pin:
            self._thread.error = OUT_OF_MEMORY
            return OUT_OF_MEMORY
        self.pinned[address] = nbytes
        return SUCCESS

    def _unregister(self, address):
        self.contexts.add(self._thread.device)
        self._check_capture("cudaHostUnregister")
        del self.pinned[address]

    def _check_capture(self, call):
        if self._capturer not in (None, threading.get_ident()):
            self.broken_captures.append(call)

    def _event(self, blocking):
        fake, done = self, threading.Event()

        class Event:
            def record(self, stream):
                fake.launch(done.set)

            def query(self):
                fake._check_capture("cudaEventQuery")
                return done.is_set()

            def synchronize(self):
                fake._check_capture("cudaEventSynchronize")
                if not done.is_set():
                    fake.waits += 1
                    fake.catch_up()

        event = Event()
        weakref.finalize(event, self._check_capture, "cudaEventDestroy")
        return event
