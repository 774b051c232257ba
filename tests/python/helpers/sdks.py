"""Every SDK behind the blocking Python client's interface, so that one scenario can run against each of them."""

import asyncio
import base64
import inspect
import itertools
import json
import re
import shutil
import subprocess
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from google.protobuf import symbol_database
from google.protobuf.message import Message

from harness import PATIENCE, REPOSITORY
from sandboxd import AsyncClient, AsyncCommand, AsyncForward, AsyncSession, errors

#: Takes the arguments of `Client`.
Connect = Callable[..., Any]
IN_SECONDS = ("timeout", "duration", "ttl", "reconnect_timeout")


@contextmanager
def asyncio_sdk() -> Iterator[Connect]:
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def wait(work: Any) -> Any:
        async def awaited() -> Any:
            return await work

        return asyncio.run_coroutine_threadsafe(awaited(), loop).result(PATIENCE)

    def items(generator: Any) -> Iterator[Any]:
        while (item := wait(anext(generator, None))) is not None:
            yield item

    class Blocked:
        def __init__(self, inner: Any) -> None:
            self._inner = inner

        def __getattr__(self, name: str) -> Any:
            member = getattr(self._inner, name)
            return (lambda *given, **named: outcome(member(*given, **named))) if callable(member) else member

    def outcome(value: Any) -> Any:
        value = wait(value) if inspect.iscoroutine(value) else value
        if isinstance(value, AsyncClient | AsyncSession | AsyncCommand | AsyncForward):
            return Blocked(value)
        return items(value) if inspect.isasyncgen(value) else value

    yield lambda *given, **named: Blocked(AsyncClient(*given, **named))
    wait(loop.shutdown_asyncgens())
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def typescript_project(directory: Path) -> Path:
    """A project outside the checkout, in which the packed SDK is installed and its tests are compiled."""
    return Path(shutil.copytree(REPOSITORY / "target/typescript", directory / "project", symlinks=True))


@contextmanager
def typescript_sdk(project: Path) -> Iterator[Connect]:
    command = ["node", "driver.js"]
    with subprocess.Popen(command, cwd=project, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node:
        driver = Remote(Driver(node), 0)
        try:
            yield lambda address, **named: driver.connect(address=address, **named)
        finally:
            node.kill()


class Driver:
    """The other end of sdk/typescript/test/driver.ts."""

    def __init__(self, node: subprocess.Popen[str]) -> None:
        self._node, self._ids, self._writing = node, itertools.count(), threading.Lock()
        self._awaited: dict[int, Future[Any]] = {}
        self._functions: list[Callable[..., Any]] = []
        threading.Thread(target=self._listen, daemon=True).start()

    def ask(self, number: int, member: str, arguments: list[Any] | None = None) -> Any:
        request = {"id": next(self._ids), "object": number, "member": member, "arguments": self._encode(arguments)}
        self._awaited[request["id"]] = answered = Future()
        self._say(request)
        answer = answered.result(PATIENCE)
        if "error" in answer:
            raise _exception(answer["name"], answer["message"], self._decode(answer["error"]))
        return self._decode(answer["value"])

    def _say(self, message: dict[str, Any]) -> None:
        with self._writing:
            print(json.dumps(message), file=self._node.stdin, flush=True)

    def _listen(self) -> None:
        for message in map(json.loads, self._node.stdout):
            if "callback" in message:
                threading.Thread(target=self._call_back, args=(message,), daemon=True).start()
            else:
                self._awaited.pop(message["id"]).set_result(message)

    def _call_back(self, message: dict[str, Any]) -> None:
        value = self._functions[message["function"]](*self._decode(message["arguments"]))
        self._say({"callback": message["callback"], "value": self._encode(value)})

    def _encode(self, value: Any) -> Any:
        match value:
            case bytes():
                return {"$bytes": base64.b64encode(value).decode()}
            case Path():
                return {"from": str(value)}
            case Message():
                return {"$message": value.DESCRIPTOR.full_name, "data": self._encode(value.SerializeToString())}
            case list() | tuple():
                return [self._encode(item) for item in value]
            case dict():
                return {key: self._encode(item) for key, item in value.items()}
            case _ if callable(value):
                self._functions.append(value)
                return {"$function": len(self._functions) - 1}
        return value

    def _decode(self, value: Any) -> Any:
        match value:
            case {"$bytes": text}:
                return base64.b64decode(text)
            case {"$message": name, "data": data}:
                return symbol_database.Default().GetSymbol(name).FromString(self._decode(data))
            case {"$object": number, "isIterator": is_iterator}:
                return self._items(number) if is_iterator else Remote(self, number)
            case {"stream": _, "skipped": _}:
                return SimpleNamespace(**{key: self._decode(item) for key, item in value.items()})
            case list():
                return [self._decode(item) for item in value]
            case dict():
                return {key: self._decode(item) for key, item in value.items()}
        return value

    def _items(self, number: int) -> Iterator[Any]:
        while not (step := self.ask(number, "next", []))["done"]:
            yield step["value"]


class Remote:
    """An object in Node. Keyword arguments become its methods' options, and seconds become milliseconds."""

    def __init__(self, driver: Driver, number: int) -> None:
        self._driver, self._number = driver, number

    def __getattr__(self, name: str) -> Any:
        def method(*given: Any, **named: Any) -> Any:
            options = dict(_option(name, key, value) for key, value in named.items())
            return self._driver.ask(self._number, _camel(name), [*given, options] if options else list(given))

        value = self._driver.ask(self._number, _camel(name))
        return method if value == {"$method": True} else value


def _option(method: str, key: str, value: Any) -> tuple[str, Any]:
    if (method, key) == ("wait", "timeout"):
        return "signal", {"$timeout": int(value * 1000)}
    return (f"{_camel(key)}Ms", value * 1000) if key in IN_SECONDS else (_camel(key), value)


def _camel(name: str) -> str:
    return re.sub("_(.)", lambda found: found[1].upper(), name)


def _exception(name: str, message: str, remote: Remote) -> Exception:
    """The exception of the same name, with the error's own fields."""
    kind = getattr(errors, name.removesuffix("Error"), None) or getattr(errors, name, None)
    if not kind:
        return TimeoutError(message) if name == "TimeoutError" else ValueError(f"{name}: {message}")
    error = kind(message, remote.metadata)
    for field in ("reason", "recoverable", "started", "retry", "advice", "request_id", "call", "result", "render"):
        setattr(error, field, getattr(remote, field))
    return error
