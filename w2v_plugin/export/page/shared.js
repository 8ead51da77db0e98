// What both the page and its worker use.

/** Returns each run of equal values, with its first place and the one after its last. */
function runsOf(values) {
  const runs = [];
  values.forEach((value, n) => {
    if (n && value === values[n - 1]) runs.at(-1).stop++;
    else runs.push({ value, start: n, stop: n + 1 });
  });
  return runs;
}

/** Returns a reader of the messages that come from the worker, or to it. */
function inboxOf(port, signal) {
  return new ReadableStream({
    start(inbox) {
      port.onmessage = ({ data }) => signal?.aborted || inbox.enqueue(data);
      signal?.addEventListener("abort", () => inbox.error(signal.reason));
    },
  }).getReader();
}
