
// Polls the summary and the pools that are open, and draws the counts, the list of pools and the tab's title.

const POLL_MS = 1000, HIDDEN_POLL_MS = 5000, POLL_TIMEOUT_MS = 4000;
// With these limits a poll stays small, however many pools and connections there are.
// The open pools share MAX_CONNECTIONS.
const MAX_ROWS = 50, MAX_OPEN = 3, MAX_CONNECTIONS = 48;
// Each state's tone, mark and name, worst first.
const STATES = {
  unreachable: ["bad", "✕", "Unreachable"], paused: ["bad", "✕", "Paused"], disabled: ["bad", "✕", "Disabled"],
  credentials_failing: ["bad", "✕", "Credentials failing"], slow_backend: ["bad", "✕", "Slow backend"],
  clients_failing: ["bad", "✕", "Clients failing"], leak: ["warn", "▲", "Leak"],
  undersized: ["warn", "▲", "Undersized"], burst: ["blue", "●", "Burst"], healthy: ["good", "✓", "Healthy"],
  unchecked: ["grey", "○", "Not checked"],
};
const lookOf = state => STATES[state] ?? ["bad", "?", state];
const isTrouble = state => ["bad", "warn"].includes(lookOf(state)[0]);
const stateOf = ({ state, checked }) => state === "healthy" && !checked ? "unchecked" : state;
const [filter, stale] = ["#filter", "#stale"].map(selector => document.querySelector(selector));

// The names of the open pools, in the order in which they were opened.
let opened = [];
// When the data that is shown was taken, and the number of the latest refresh. Only that one may draw.
let shownAt = null, latestRefresh = 0;

function finding(found, now) {
  const [tone, mark, name] = lookOf(stateOf(found));
  const advice = found.advice.split("`").map((part, index) => index % 2 ? el("code", {}, part) : el("span", {}, part));
  return el(`div.notice.${tone}`, { "data-diagnosis": found.state, "data-key": found.state },
    el("div.row", {}, el("h3.toned", {}, `${mark} ${name}`),
      stateOf(found) !== "unchecked" && el("div.muted", {}, `for ${wholeDuration(now - found.since_at)}`)),
    el("p", {}, found.evidence), el("p", {}, el("b", {}, "Advice: "), advice));
}

function poolSection(pool, now) {
  const { name, diagnosis } = pool, isOpen = "history" in pool, state = stateOf(diagnosis);
  const [tone, mark, verdict] = lookOf(state), hasFindings = isOpen || isTrouble(state);
  const about = isOpen ? ["database ", el("bdi", {}, pool.database), ` · ${pool.mode} mode`]
    : `${pool.in_use} / ${pool.size_limit} in use · ${pool.waiting} waiting`;
  return el(isOpen ? "section.open" : "section", { id: `pool-${name}`, "data-pool": name, "data-key": name },
    el("button.row", { "aria-expanded": isOpen, "data-toggle": name },
      el("h2.clip", { title: name }, name), el("span.muted.clip", {}, about),
      !hasFindings && el(`span.toned.end.${tone}`, {}, `${mark} ${verdict}`)),
    hasFindings && el("div.findings", {}, [diagnosis, ...diagnosis.also].map(found => finding(found, now))),
    isOpen && details(pool, now));
}

const countsInOrder = counts =>
  Object.keys({ ...STATES, ...counts }).filter(state => counts[state]).map(state => [state, counts[state]]);
const totalOf = counts => Object.values(counts).reduce((sum, count) => sum + count, 0);

function titleOf({ counts, unready, reload_error }) {
  const troubles = countsInOrder(counts).filter(([state]) => isTrouble(state));
  const named = troubles.map(([state, count]) => `${totalOf(counts) > 1 ? `${count} ` : ""}${lookOf(state)[2]}`);
  if (named.length) return `${lookOf(troubles[0][0])[1]} ${named.join(", ")} · leasepool`;
  return unready ? "✕ Not ready · leasepool" : reload_error ? "▲ Reload failed · leasepool" : "leasepool";
}

function render({ version, now, started_at, unready, reload_error, counts, matches, pools }, openPools) {
  const draw = (tag, id, ...children) => patch(document.getElementById(id), el(tag, { id }, ...children));
  const notice = (title, text) => text != null && el("p.notice.warn", { "data-key": title }, el("b", {}, title), text);
  const chip = ([state, count]) => el(`button.chip.toned.${lookOf(state)[0]}`,
    { "data-key": state, "data-filter": state, "aria-pressed": filter.value === state },
    `${lookOf(state)[1]} ${count} ${lookOf(state)[2]}`);
  const listed = pools.map(pool => openPools.find(open => open.name === pool.name) ?? pool);
  // A pool that a link has opened is shown even if it is too far down the list.
  const shown = [...listed, ...(filter.value.trim() ? [] : openPools.filter(open => !listed.includes(open)))];
  selectedNode = getSelection().anchorNode;
  draw("span.muted", "about", version, el("span", {}, ` · up ${wholeDuration(now - started_at)}`));
  draw("div", "notices", notice("Not ready: ", unready), notice("The last reload failed: ", reload_error));
  draw("div", "counts", countsInOrder(counts).map(chip));
  document.querySelector("nav").hidden = totalOf(counts) < 2 && !filter.value;
  draw("div", "pools", shown.map(pool => poolSection(pool, now)),
    !shown.length && el("p.muted", {}, totalOf(counts) ? "No pool matches the filter." : "There are no pools."),
    matches > shown.length && el("p.muted", {}, `and ${matches - shown.length} more. Use the filter to find one.`));
}

async function read(parameters) {
  const options = { cache: "no-store", signal: AbortSignal.timeout(POLL_TIMEOUT_MS) };
  const response = await fetch(`status?${new URLSearchParams(parameters)}`, options);
  // A reload may have removed a pool that is open.
  if (response.status === 404 && "pool" in parameters) return { pools: [] };
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return response.json();
}

// A hidden tab asks only for the counts, which keep its title true.
async function refresh() {
  const number = ++latestRefresh, isHidden = document.hidden && shownAt !== null;
  try {
    const summary = await read({ view: "summary", filter: filter.value, limit: isHidden ? 0 : MAX_ROWS });
    if (shownAt === null && totalOf(summary.counts) <= MAX_OPEN) opened = summary.pools.map(pool => pool.name);
    const limit = Math.floor(MAX_CONNECTIONS / opened.length);
    const replies = await Promise.all((isHidden ? [] : opened).map(pool => read({ pool, limit })));
    if (number !== latestRefresh) return;
    document.title = titleOf(summary);
    if (isHidden) return;
    render(summary, replies.flatMap(reply => reply.pools));
    if (shownAt === null) scrollToLinked();
    [shownAt, stale.hidden] = [summary.now, true];
  } catch (error) {
    if (number !== latestRefresh) return;
    const data = shownAt === null ? "No data." : `Stale: last updated ${new Date(shownAt * 1000).toLocaleString()}.`;
    const text = `${data} Cannot read the status (${error.message}). Still trying.`;
    if (stale.textContent !== text) stale.textContent = text;
    [document.title, stale.hidden] = ["✕ No answer · leasepool", false];
  }
}

// A link such as #pool-orders opens that pool.
const linked = () => new URLSearchParams(location.hash.replace("#pool-", "pool=")).get("pool");
const scrollToLinked = () => document.getElementById(`pool-${linked()}`)?.scrollIntoView();
function openPool(name) {
  if (name != null) opened = [...opened.filter(other => other !== name), name].slice(-MAX_OPEN);
}

addEventListener("click", ({ target }) => {
  const { toggle, filter: state } = target.closest("button")?.dataset ?? {};
  if (state != null) filter.value = filter.value === state ? "" : state;
  else if (toggle == null) return;
  else if (opened.includes(toggle)) opened = opened.filter(name => name !== toggle);
  else openPool(toggle);
  refresh();
});
addEventListener("hashchange", () => {
  openPool(linked());
  refresh().then(scrollToLinked);
});
filter.addEventListener("input", refresh);
document.addEventListener("visibilitychange", refresh);

async function poll() {
  for (let waited = Infinity; ; waited += POLL_MS) {
    const isDue = !document.hidden || waited >= HIDDEN_POLL_MS;
    if (isDue) waited = 0;
    await Promise.all([isDue && refresh(), new Promise(wake => setTimeout(wake, POLL_MS))]);
  }
}
openPool(linked());
poll();
