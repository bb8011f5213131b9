"""A fake bundle, which calls the child's RPC methods without dsh."""

import json
import time
from asyncio import Event

from ctxladder.formats.dsh import get_plugin_data, join_block_text
from ctxladder.hosts.dsh.event_log import EventLog
from ctxladder.hosts.dsh.service import Service
from tests.support.conversations import generate_prose

SUMMARY_USAGE = {"inputTokens": 3000, "outputTokens": 50}


def make_message(content, role="user", **source):
    return {
        "role": role,
        "content": [{"type": "text", "text": content}] if isinstance(content, str) else content,
        "source": {"kind": "user" if role == "user" else "model"} | source,
    }


class FakeBundle:
    """Does what the bundle does for one session. dsh's log is the list `events`."""

    def __init__(self, portal, archive_directory):
        self.portal, self.archive_directory, self.events = portal, archive_directory, []
        self.config = {"modelSummaries": False}
        self.header, self.route, self.system_prompt = {}, {"model": "m", "window": 8000}, ""
        self.count_tokens = None  # if set, replies report their request's size as usage
        self.request_sizes = []
        self.summary_calls, self.summary_release = [], Event()
        self.restart_child()

    def restart_child(self):
        self.service, self.sent_count, self.resend_count = Service(self.complete_summary), 0, 0
        self.unsent_restore = self.read_restore_data()
        if self.unsent_restore:
            self.sent_count = self.unsent_restore["snapshots"][-1]["nextSeq"]

    def read_restore_data(self):
        """Return the snapshots that lead to the current checkpoint, and the events they need."""

        def get_snapshot(seq):
            return get_plugin_data(self.events[seq]["data"]["message"]).get("snapshot")

        checkpoint = self.replay_events().find_checkpoint()
        if not (last := checkpoint and get_snapshot(checkpoint.seq)):
            return None
        snapshots = [last]
        while (seq := snapshots[0]["previousSeq"]) is not None:
            snapshots.insert(0, get_snapshot(seq))
        return {"snapshots": snapshots, "events": [self.events[seq] for seq in last["eventSeqs"]]}

    async def complete_summary(self, _method, params):
        self.summary_calls.append(params)
        await self.summary_release.wait()
        blocks = [{"type": "text", "text": "- a summary"}]
        return {"finish": {"kind": "stop"}, "blocks": blocks, "usage": SUMMARY_USAGE}

    def build_common_params(self):
        config = self.config | {"archiveDirectory": str(self.archive_directory)}
        return {"config": config, "language": "en"}

    def call_page_method(self, method, **staged):
        """Call "status", or "preview" with the unsaved settings `staged`."""
        params = {"route": self.route, "prompt": {"system": self.system_prompt}, "staged": staged}
        return self.portal.call(
            self.service.handle_request, method, params | self.build_common_params()
        )

    def run_command(self, line):
        name, _, text = line.removeprefix("/").partition(" ")
        return self.call_method("command", name=name, text=text)

    def submit_call(self, method, start, stop, session="s", **params):
        """Return the future of a call that carries the events in `range(start, stop)`."""
        update = {
            "header": self.header | {"id": session},
            "from": start,
            "until": stop,
            "auto": True,
        }
        update |= {"events": self.events[start:stop], "route": self.route}
        update["prompt"] = {"system": self.system_prompt}
        update["restore"], self.unsent_restore = self.unsent_restore, None
        params |= {"news": update} | self.build_common_params()
        return self.portal.start_task_soon(self.service.handle_request, method, params)

    def call_method(self, method, **params):
        for _ in range(4):
            start, self.sent_count = self.sent_count, len(self.events)
            response = self.submit_call(method, start, self.sent_count, **params).result()
            if "value" in response:
                return json.loads(json.dumps(response["value"]))
            self.sent_count, self.resend_count = 0, self.resend_count + 1
        raise AssertionError("the child requested a resend 4 times")

    def append_event(self, message, replaced_seqs=None, **data):
        event = {"seq": len(self.events), "time": 1000 * time.time(), "type": "message"}
        operation = "append"
        if replaced_seqs:
            operation = {"startSeq": replaced_seqs[0], "endSeq": replaced_seqs[-1]}
        self.events.append(event | {"surfaceOp": operation, "data": {"message": message, **data}})

    def apply_plan(self, plan):
        for change in plan["replacements"]:
            source = change.get("source", {})
            source |= {"kind": "compact-checkpoint"} if change["how"] == "fold" else {}
            self.append_event(make_message(change["content"], **source), change["seqs"])
        for insertion in plan["notes"]:
            self.append_event(make_message(insertion["content"], **insertion["source"]))

    def run_turn(self, text, reply="Noted."):
        """Return the text of the turn's request."""
        self.append_event(make_message(text))
        self.apply_plan(self.call_method("step", incoming=[]))
        request_text = self.render_surface()
        usage = None
        if self.count_tokens:
            self.request_sizes.append(self.count_tokens(self.system_prompt + request_text))
            usage = {"inputTokens": self.request_sizes[-1]}
        self.append_event(make_message(reply, "assistant", model=self.route["model"]), usage=usage)
        self.call_method("finish")
        return request_text

    def run_long_turns(self, turn_count):
        for index in range(turn_count):
            self.run_turn("Go on.", generate_prose(900, len(self.events) + index))

    def replay_events(self):
        log = EventLog(self.header | {"id": "s"})
        log.apply_events(self.events, len(self.events))
        return log

    def render_surface(self):
        return "\n".join(join_block_text(node.blocks) for node in self.replay_events().surface)

    def read_archive_bytes(self):
        return b"".join(path.read_bytes() for path in self.archive_directory.iterdir())
