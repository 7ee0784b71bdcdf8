// One transfer against time: for each attempt, a lane of compute above a lane of pulls. A striped
// prompt also has a lane for each engine that computed stripes.

import { count, element, explain, time } from "./dom.js";

const LANES = [
  { kind: "compute", end: "prefill", start: "computeStartMs", layers: "layerComputedMs" },
  { kind: "pull", end: "decode", start: "pullStartMs", layers: "layerPulledMs" },
];
const MOST_LAYERS_DRAWN = 600;

export function waterfall(transfer) {
  const chunks = transfer.attempts.flatMap((attempt) => attempt.chunks);
  const ends = chunks.map((chunk) => Math.max(chunk.pullStartMs, ...chunk.layerPulledMs));
  const from = Math.min(0, ...[...chunks, ...transfer.stripes].map((it) => it.computeStartMs));
  const to = Math.max(transfer.durationMs, from + 1, ...ends);
  const withLayers = chunks.flatMap((chunk) => chunk.layerPulledMs).length <= MOST_LAYERS_DRAWN;

  function place(node, start, end = start) {
    node.style.left = `${(100 * (start - from)) / (to - from)}%`;
    node.style.width = `${(100 * (end - start)) / (to - from)}%`;
    return node;
  }

  function bars(lane, chunk) {
    const start = chunk[lane.start];
    const end = Math.max(start, ...chunk[lane.layers]);
    const tokens = `${count(chunk.startToken)}–${count(chunk.endToken)}`;
    const bar = element("div", `bar ${lane.kind}`, tokens);
    bar.title = `${lane.kind} of tokens ${tokens}: ${time(start)} to ${time(end)}`;
    const layers = withLayers ? chunk[lane.layers] : [];
    return [place(bar, start, end), ...layers.map((at) => place(element("i", "layer"), at))];
  }

  function rows(attempt) {
    const caption = element("p", "attempt", element("b", "", `Attempt ${attempt.number}`));
    caption.append(element("span", "muted", attempt.choice));
    if (attempt.failure) caption.append(element("span", "failure", explain(attempt.failure)));
    const lanes = LANES.flatMap((lane) => [
      element("div", "label", element("b", lane.kind, lane.kind), attempt[lane.end]),
      element("div", "track", ...attempt.chunks.flatMap((chunk) => bars(lane, chunk))),
    ]);
    return [caption, ...(attempt.chunks.length ? lanes : [])];
  }

  function stripeLane(instance) {
    const own = transfer.stripes.filter((stripe) => stripe.instance === instance);
    const chunks = own.map((stripe) => ({ ...stripe, layerComputedMs: [stripe.computeEndMs] }));
    return [
      element("div", "label", element("b", "compute", "stripes"), instance),
      element("div", "track", ...chunks.map((chunk) => bars(LANES[0], chunk)[0])),
    ];
  }

  const ring = [...new Set(transfer.stripes.map((stripe) => stripe.instance))];
  const lanes = [...ring.flatMap(stripeLane), ...transfer.attempts.flatMap(rows)];
  const marks = ticks(to).map((at) => place(element("span", "", time(at)), at));
  const footer = chunks.length
    ? element("div", "axis", ...marks)
    : element("p", "attempt muted", "No chunk has arrived.");
  return element("div", "waterfall", ...lanes, footer);
}

/** Up to eight round times, from 0. */
function ticks(end) {
  const power = 10 ** Math.floor(Math.log10(Math.max(end, 1) / 8));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => end / size <= 8);
  return Array.from({ length: Math.ceil((0.96 * end) / step) }, (_, index) => index * step);
}
