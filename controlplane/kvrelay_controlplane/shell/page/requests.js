import { badge, count, element, note, table, time } from "./dom.js";

const COLUMNS = [
  { title: "Request", cell: (r) => element("span", "", element("span", "id", r.id), note(r.tenant)) },
  { title: "Began", cell: (r) => new Date(r.startTime).toLocaleTimeString("en-GB") },
  { title: "State", cell: (r) => element("span", "", badge(r.state), note(r.detail)) },
  { title: "Legs", cell: route },
  { title: "Prompt", number: true, cell: (r) => count(r.promptTokens) },
  { title: "Our queue", number: true, cell: (r) => time(r.queuedMs) },
  { title: "Engines' queues", number: true, cell: eachLeg("queueMs") },
  { title: "Compute", number: true, cell: eachLeg("computeMs") },
  { title: "Wire", number: true, cell: eachLeg("wireMs") },
  { title: "Took", number: true, cell: (r) => time(r.durationMs) },
];

/** Each arrow between two legs leads to their transfer. */
function route({ legs, localReason }) {
  const parts = legs.flatMap(({ instance, transferId }) => {
    if (!transferId) return [instance];
    const arrow = element("a", "", "→");
    arrow.href = `#${encodeURIComponent(transferId)}`;
    arrow.title = "Show the transfer";
    return [instance, " ", arrow, " "];
  });
  return element("span", "", ...parts, note(localReason));
}

function eachLeg(name) {
  return ({ legs }) => legs.map(({ times }) => (times ? time(times[name]) : "–")).join(" + ");
}

export function requestTable(requests, wantedId) {
  const none = wantedId ? `No request ${wantedId} is live or remembered.` : "No request has come yet.";
  return table(COLUMNS, requests, none);
}
