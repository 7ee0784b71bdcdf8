// Names and details come from other machines. They enter the page only as text nodes.

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** "TRANSFER_STATE_PULLING" is "pulling". */
export function word(value) {
  return String(value).replace(/^(ROLE|\w+_STATE|FAILURE_REASON)_/, "").toLowerCase();
}

export function badge(state) {
  return element("span", `badge ${word(state)}`, word(state));
}

export function note(text) {
  return text ? element("span", "note muted", text) : "";
}

export function count(number) {
  return Number(number).toLocaleString("en");
}

export function time(ms) {
  const size = Math.abs(ms);
  if (size < 1000) return `${Number(ms.toFixed(size < 10 ? 1 : 0))} ms`;
  if (size < 120e3) return `${Number((ms / 1000).toFixed(size < 10e3 ? 2 : 1))} s`;
  return size < 7200e3 ? `${Math.round(ms / 60e3)} min` : `${Math.round(ms / 3600e3)} h`;
}

export function explain(failure) {
  return [word(failure.reason), failure.detail].filter(Boolean).join(": ");
}

/** A list of labelled figures, from an object. */
export function figures(values) {
  return Object.entries(values).map(([label, value]) =>
    element("div", "", element("dt", "", label), element("dd", "", value)),
  );
}

/** Each column has a `title`, a `cell` function and, to align it right, `number`. */
export function table(columns, rows, whenEmpty) {
  if (!rows.length) return element("p", "empty muted", whenEmpty);
  const line = (tag, content) =>
    element("tr", "", ...columns.map((c) => element(tag, c.number && "number", content(c))));
  const head = element("thead", "", line("th", (column) => column.title));
  const body = element("tbody", "", ...rows.map((row) => line("td", (c) => c.cell(row))));
  return element("table", "", head, body);
}
