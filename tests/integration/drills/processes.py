"""Running part of a drill in a child process."""

import logging
import multiprocessing
import traceback

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["ctxladder.api.ladder", "ctxladder.formats.files"])
TIMEOUT_SECONDS = 300


class Child:
    """Runs a generator function in a child process. Yielded values survive a kill."""

    def __init__(self, function, *arguments):
        self._reader, writer = _CONTEXT.Pipe(duplex=False)
        self.process = _CONTEXT.Process(target=_run_generator, args=(writer, function, arguments))
        self.process.start()
        writer.close()

    def results(self):
        values = []
        try:
            while self._reader.poll(TIMEOUT_SECONDS):
                is_failure, value = self._reader.recv()
                assert not is_failure, value
                values.append(value)
            raise AssertionError(f"the child sent nothing for {TIMEOUT_SECONDS} s")
        except EOFError:
            self.process.join()
            return values
        finally:
            self.process.kill()
            self._reader.close()


def _run_generator(writer, function, arguments):
    logging.disable()
    try:
        for value in function(*arguments):
            writer.send((False, value))
    except Exception:
        writer.send((True, traceback.format_exc()))
