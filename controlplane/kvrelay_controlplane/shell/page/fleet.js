// The cluster by model: its objectives, the instances its work calls for, and who holds its experts.

import { count, element, note, table } from "./dom.js";

const OUTCOMES = ["met", "lateFirstToken", "wideTokenGap", "refused"];

const OBJECTIVE_COLUMNS = [
  { title: "Model", cell: (a) => a.model },
  { title: "First token", cell: (a) => objective(a.firstTokenObjective) },
  { title: "Token gap", cell: (a) => objective(a.tokenGapObjective) },
  { title: "Met", number: true, cell: met },
  { title: "Late", number: true, cell: (a) => count(Number(a.lateFirstToken)) },
  { title: "Wide gaps", number: true, cell: (a) => count(Number(a.wideTokenGap)) },
  { title: "Refused", number: true, cell: (a) => count(Number(a.refused)) },
];

const SIZE_COLUMNS = [
  { title: "Model", cell: (r) => r.model },
  { title: "Prefill", cell: (r) => size(r.prefill, r.readyPrefill, r.prefillDemand) },
  { title: "Decode", cell: (r) => size(r.decode, r.readyDecode, r.decodeDemand) },
  { title: "Ready for both", number: true, cell: (r) => count(r.readyBoth) },
];

const SHARD_COLUMNS = [
  { title: "Shard", cell: ({ shard }) => String(shard.index) },
  { title: "Layers", cell: ({ shard }) => layers(shard.layers) },
  { title: "Slice", cell: ({ shard }) => `${shard.slice + 1} of ${shard.slices}` },
  { title: "Ready", cell: ({ ready }) => ready.join(", ") || element("b", "failure", "none") },
  { title: "Loading", cell: ({ loading }) => loading.join(", ") },
];

function objective(duration) {
  const seconds = parseFloat(duration);
  return seconds ? `${seconds} s` : "none";
}

function met(attainment) {
  const all = OUTCOMES.reduce((sum, outcome) => sum + Number(attainment[outcome]), 0);
  const share = all ? note(`${((100 * attainment.met) / all).toFixed(1)}%`) : "";
  return element("span", "", element("b", "", count(Number(attainment.met))), share);
}

function size(recommended, ready, demand) {
  const facts = note(`${count(ready)} ready, with work for ${demand.toFixed(1)}`);
  return element("span", "", element("b", "", count(recommended)), facts);
}

function layers(names) {
  const ends = names.length > 1 ? `${names[0]} to ${names.at(-1)}` : names[0];
  return element("span", "", count(names.length), note(ends));
}

export function objectives(attainments) {
  if (!attainments.length) return [];
  const rows = element("div", "scroll", table(OBJECTIVE_COLUMNS, attainments));
  return [element("h2", "", "Requests by their objectives"), rows];
}

export function sizes(recommendations) {
  if (!recommendations.length) return [];
  const rows = element("div", "scroll", table(SIZE_COLUMNS, recommendations));
  return [element("h2", "", "Recommended instances"), rows];
}

export function expertPool({ model, shards, attention, gap }) {
  const users = `used by ${attention.join(", ") || "no engine"}`;
  return [
    element("h2", "", "Experts", element("span", "id", model), note(users)),
    gap ? element("p", "footer failure", gap) : "",
    element("div", "scroll", table(SHARD_COLUMNS, shards, "No FFN worker has joined.")),
  ];
}
