import { badge, count, element, explain, figures, note, table, time, word } from "./dom.js";
import { expertPool, objectives, sizes } from "./fleet.js";
import { requestTable } from "./requests.js";
import { waterfall } from "./waterfall.js";

const REFRESH_MS = 1000;
const TIMEOUT_MS = 5000;
const MOST_INSTANCES = 100;
const ROLE_SOURCES = { ROLE_SOURCE_REBALANCING: "rebalanced", ROLE_SOURCE_OPERATOR: "set by hand" };

const INSTANCE_COLUMNS = [
  { title: "Instance", cell: (i) => element("b", "", i.id) },
  { title: "Role", cell: role },
  { title: "State", cell: (i) => element("span", "", badge(i.state), note(i.detail)) },
  { title: "Model", cell: (i) => i.model },
  { title: "Requests", number: true, cell: (i) => count(i.activeRequests) },
  { title: "Pinned blocks", number: true, cell: (i) => count(i.pinnedBlocks) },
  { title: "KV pool in use", cell: pool },
];

const TRANSFER_COLUMNS = [
  { title: "Transfer", cell: link },
  { title: "Began", cell: (t) => new Date(t.startTime).toLocaleTimeString("en-GB") },
  {
    title: "State",
    cell: (t) => element("span", "", badge(t.state), note(t.failure && word(t.failure.reason))),
  },
  { title: "Prefill → decode", cell: route },
  { title: "Prompt", number: true, cell: (t) => count(t.promptTokens) },
  { title: "Pulled", number: true, cell: (t) => count(t.tokensPulled) },
  { title: "Recomputed", number: true, cell: (t) => count(t.tokensRecomputed) },
  { title: "Took", number: true, cell: (t) => time(t.durationMs) },
  { title: "Exposed", number: true, cell: exposed },
];

function route({ prefill, decode, cachedOnly }) {
  return element("span", "", `${prefill} → ${decode}`, note(cachedOnly && "loan"));
}

function role({ role, roleSource }) {
  return element("span", "", word(role), note(ROLE_SOURCES[roleSource]));
}

function exposed(transfer) {
  return transfer.exposedMs ? time(transfer.exposedMs) : "–";
}

function pool({ engine, freeBlocks }) {
  if (!engine) return "";
  const used = Math.max(0, engine.totalBlocks - freeBlocks);
  const fill = element("span");
  fill.style.width = `${(100 * used) / engine.totalBlocks}%`;
  const figure = note(`${count(used)} of ${count(engine.totalBlocks)}`);
  return element("span", "", element("span", "meter", fill), figure);
}

function link(transfer) {
  const anchor = element("a", "id", transfer.id.slice(0, 12));
  anchor.href = `#${encodeURIComponent(transfer.id)}`;
  if (transfer.id === selectedId()) anchor.setAttribute("aria-current", "true");
  return anchor;
}

function selectedId() {
  try {
    return decodeURIComponent(location.hash.slice(1));
  } catch {
    return location.hash.slice(1);
  }
}

function wantedRequest() {
  return document.getElementById("request-id").value.trim();
}

function totals(status) {
  const sum = (counts) => Object.values(counts).reduce((total, n) => total + Number(n), 0);
  const { completed = 0, recomputed = 0, failed = 0 } = status.finishedTransfers;
  return figures({
    "Instances ready": `${status.readyInstances} of ${status.instances}`,
    "Live transfers": count(status.liveTransfers),
    Queued: count(status.queuedRequests),
    Completed: count(completed),
    Recomputed: count(recomputed),
    Failed: count(failed),
    "On one engine": count(sum(status.localRequests)),
  });
}

function detail(transfer) {
  if (!transfer) {
    return [element("p", "empty muted", `No transfer ${selectedId()} is live or remembered.`)];
  }
  const { forecast } = transfer.attempts.at(-1) ?? {};
  const facts = figures({
    Prompt: `${count(transfer.promptTokens)} tokens`,
    Cached: count(transfer.tokensCached),
    Pulled: count(transfer.tokensPulled),
    Recomputed: count(transfer.tokensRecomputed),
    ...(transfer.prefillTokens && {
      "Computed on prefill": count(transfer.prefillTokens.computed),
      "Wasted on prefill": count(transfer.prefillTokens.wasted),
    }),
    Moved: `${(transfer.bytesPulled / 1e6).toFixed(1)} MB`,
    Queued: time(transfer.queuedMs),
    Took: time(transfer.durationMs),
    Exposed: exposed(transfer),
    ...(transfer.decodeWaitMs && { "Waited for decode": time(transfer.decodeWaitMs) }),
    ...(forecast && {
      "Predicted first token": time(forecast.firstTokenMs),
      "Known on prefill": count(forecast.prefillTokensCached),
    }),
  });
  const ids = { model: transfer.model, request: transfer.requestId, trace: transfer.traceId };
  ids["after loan"] = transfer.previousId;
  const known = Object.entries(ids).filter(([, value]) => value);
  return [
    element("h2", "", "Transfer", element("span", "id", transfer.id), badge(transfer.state)),
    element("dl", "facts", ...facts),
    waterfall(transfer),
    transfer.failure ? element("p", "footer failure", explain(transfer.failure)) : "",
    element("p", "footer muted", known.map((pair) => pair.join(" ")).join(" · ")),
  ];
}

/** What has not changed is left alone, so that a reader keeps their selection and focus. */
function show(id, ...children) {
  const node = document.getElementById(id);
  const fresh = node.cloneNode();
  fresh.append(...children);
  if (!fresh.isEqualNode(node)) node.replaceChildren(...fresh.childNodes);
}

/** A section that has nothing to say is not shown. */
function showIfAny(id, children) {
  show(id, ...children);
  document.getElementById(id).hidden = !children.length;
}

function render({ status, instances, requests, transfers, selected }) {
  const uptime = time(parseFloat(status.uptime) * 1000);
  const blocked = status.blockedPairs.map((pair) =>
    element("li", "", `${pair.prefill} → ${pair.decode} is not in use: ${pair.detail}`),
  );
  show("about", `${status.leader} · version ${status.version} · up ${uptime}`);
  show("totals", ...totals(status));
  show("blocked", ...blocked);
  const unlisted = status.instances - instances.length;
  const more = `${count(unlisted)} more are not shown. Those that are not ready come first.`;
  show(
    "instances",
    table(INSTANCE_COLUMNS, instances, "No sidecar has joined."),
    unlisted > 0 ? element("p", "empty muted", more) : "",
  );
  showIfAny("objectives", objectives(status.attainments));
  showIfAny("sizes", sizes(status.recommendations));
  showIfAny("pools", status.expertPools.flatMap(expertPool));
  show("requests", requestTable(requests, wantedRequest()));
  show("transfers", table(TRANSFER_COLUMNS, transfers, "No request has been disaggregated yet."));
  showIfAny("transfer", selectedId() ? detail(selected) : []);
}

async function refresh() {
  const wanted = selectedId();
  // Built from the origin, since fetch refuses a relative URL on a page opened with a password.
  const url = new URL("overview", location.origin + location.pathname);
  url.searchParams.set("transfer", wanted);
  url.searchParams.set("request", wantedRequest());
  url.searchParams.set("instances", MOST_INSTANCES);
  try {
    const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (response.status === 503) throw new Error(await response.text());
    if (!response.ok) throw new Error(`HTTP ${response.status}`);
    const overview = await response.json();
    if (wanted === selectedId()) render(overview);
    show("connection", element("span", "badge ready", "live"));
  } catch (error) {
    show("connection", element("span", "badge failed", `out of date: ${error.message}`));
  }
}

async function poll() {
  if (!document.hidden) await refresh();
  setTimeout(poll, REFRESH_MS);
}

addEventListener("hashchange", async () => {
  await refresh();
  document.getElementById("transfer").scrollIntoView({ block: "nearest" });
});
document.getElementById("request-id").addEventListener("change", refresh);
poll();
