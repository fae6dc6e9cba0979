
// Draws what an open pool shows: its figures, its charts, its credentials and who holds its connections.

const MAX_GENERATIONS = 12;
const AGE_LABELS = ["<10s", "<1m", "<5m", "<15m", "<1h", "≥1h"];
const TIMELINE_SPANS = [15, 30, 60, 180, 360, 900, 1800, 3600, 10800, 21600, 43200, 86400, 259200, 518400];

// Each step has a round half, for the label in the middle of the axis.
function roundCeiling(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return magnitude * [1, 2, 4, 6, 10].find(step => step * magnitude >= value * 0.999);
}

// Series share the left axis, unless one is marked `right`.
function chart(title, history, series) {
  const span = [60, 120].find(seconds => history.length <= seconds) ?? 300;
  const topOf = ({ right, least }) => roundCeiling(Math.max(least,
    ...series.filter(other => other.right === right).flatMap(({ field }) => history.map(point => point[field] ?? 0))));
  const yAxis = line => labels("div.axis.y", line ? [1, 0.5, 0].map(part => line.format(part * topOf(line))) : []);
  const xOf = index => (100 - (history.length - 1 - index) * 100 / span).toFixed(2);
  const looks = line => line.tone + (line === series[0] ? "" : ".dashed");
  const paths = line => {
    const top = topOf(line);
    const points = history.map((point, index) => `${xOf(index)},${(100 - point[line.field] / top * 100).toFixed(1)}`);
    return [line === series[0] && el(`path.area.${line.tone}`, { d: `M${xOf(0)},100 ${points.join(" ")} V100` }),
      el(`path.series.${looks(line)}`, { d: `M${points.join(" ")}` })];
  };
  const key = line => el(`span.key.${looks(line)}`, {}, el("span.muted", {}, `${line.label} `),
    el("b", {}, history.length ? line.format(history.at(-1)[line.field] ?? 0) : NONE));
  return el("figure", {}, el("h3", {}, title), el("figcaption.row", {}, series.map(key)),
    el("div.plot", {}, yAxis(series[0]),
      el("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title },
        el("path", { d: "M0,0 H100 M0,50 H100 M0,100 H100" }), history.length ? series.flatMap(paths) : []),
      yAxis(series.find(line => line.right)), labels("div.axis.x", [`${duration(span)} ago`, "now"])));
}

function charts({ history, connections_by_age, oldest_connection_seconds }) {
  const count = { format: rounded, least: 2 };
  return el("div.charts", {},
    chart("Utilization", history, [{ field: "utilization", label: "in use", tone: "blue", format: percent, least: 1 }]),
    chart("Wait", history, [
      { field: "wait_seconds", label: "mean", tone: "blue", format: duration, least: 0.002 },
      { field: "waiting", label: "clients (right)", tone: "warn", right: true, ...count }]),
    chart("Timeouts per second", history, [
      { field: "timeouts", label: "timeouts", tone: "bad", ...count },
      { field: "rejections", label: "rejections", tone: "grey", ...count }]),
    ageHistogram(connections_by_age, oldest_connection_seconds));
}

function ageHistogram(counts, oldest) {
  const tallest = Math.max(1, ...counts), open = counts.reduce((sum, count) => sum + count);
  const summary = open ? `${open} open, oldest ${wholeDuration(oldest)}` : "None open";
  return el("figure", {}, el("h3", {}, "Connection age"), el("figcaption.muted", {}, summary),
    el("div.histogram", {}, counts.map((count, index) => el("div", {},
      el("div.column", {}, count || "", el("div", { style: `height:${count / tallest * 70}px` })),
      el("span.muted", {}, AGE_LABELS[index])))));
}

const isLive = credential => credential.state !== "ended" && credential.state !== "gone";

// The phases as [name, from, to]. One that was skipped has no start, and the one before it runs on.
function phases(credential, now) {
  const { fetched_at, current_at, draining_at, ended_at, gone_at, next_rotation_at, hard_end_at } = credential;
  const planned = isLive(credential) ? next_rotation_at ?? hard_end_at : null;
  const end = ended_at ?? gone_at ?? now;
  return [["candidate", fetched_at, current_at ?? draining_at ?? end], ["current", current_at, draining_at ?? end],
    ["draining", draining_at, end], ["planned", now, planned]]
    .filter(([, from, to]) => from != null && to != null && to > from);
}

function outlook(credential, now) {
  const { gone_at, expires_at, next_rotation_at, hard_end_at, connections } = credential;
  if (gone_at != null) return ` ${wholeDuration(now - gone_at)} ago`;
  const open = ` · ${plural(connections, "connection")}`;
  if (!isLive(credential)) return open;
  if (expires_at == null) return `${open} · no expiry`;
  if (expires_at <= now) return `${open} · expired`;
  if (next_rotation_at != null) return `${open} · rotation ${countdown(next_rotation_at, now, "due")}`;
  return hard_end_at == null ? open : `${open} · hard end ${countdown(hard_end_at, now, "now")}`;
}

function timeline({ credentials, generations }, now) {
  const title = el("h3", {}, "Credential generations");
  if (!credentials.length) return el("div", {}, title, el("p.muted", {}, "No credential has been fetched yet."));
  const shown = credentials.slice(-MAX_GENERATIONS).reverse(), older = generations - shown.length;
  // The window follows the length of a lease, in steps so that the scale holds still. Now is at three quarters.
  const lifetime = Math.max(...shown.map(each => (each.gone_at ?? each.hard_end_at ?? now) - each.fetched_at));
  const needed = Math.min(now - shown.at(-1).fetched_at, 8 * lifetime);
  const past = TIMELINE_SPANS.find(span => span >= needed) ?? TIMELINE_SPANS.at(-1), future = past / 3;
  const xOf = time => Math.min(100, Math.max(0, (time - now + past) / (past + future) * 100));
  const segment = ([name, from, to]) => el(`span.segment.${name}${to > now + future ? ".beyond" : ""}`,
    { title: `${name}: ${duration(to - from)}`, style: `left:${xOf(from)}%;width:${xOf(to) - xOf(from)}%` });
  const row = credential => el(`div.generation${isLive(credential) ? "" : ".muted"}`,
    { "data-key": credential.generation },
    el("span.clip", { title: credential.user }, el("b", {}, `#${credential.generation} `),
      el("code", {}, credential.user)),
    el("div.track", {}, phases(credential, now).filter(([, , to]) => to > now - past).map(segment)),
    el("span", {}, el(isLive(credential) ? "b" : "span", {}, credential.state), outlook(credential, now)));
  const legend = ["candidate", "current", "draining", "planned"].map(name =>
    el("small", {}, el(`span.segment.${name}`, {}), ` ${name}`));
  return el("div", {}, el("div.row", {}, title, el("div.row.end", {}, legend)), shown.map(row),
    el("div.generation", {}, el("div.axis", {},
      el("span", {}, `${duration(past)} ago`), el("span.now", {}, "now"), el("span", {}, `+${duration(future)}`))),
    older > 0 && el("small", {}, `and ${older} more`));
}

// Each column's heading, its class and its width in percent. On a phone, the classes place the cells in a card.
const HOLDER_COLUMNS = [["Client", "id", 9], ["Application", "application", 15], ["Held for", "held", 8],
  ["Doing", "doing", 22], ["User", "user", 11], ["Address", "address", 16], ["Backend pid", "pid", 9],
  ["Pin reason", "pin", 10]];

function holder({ pid, server, login, held_seconds, pinned, client, lease_warning }, now) {
  const isOwn = client.is_leasepool, isLeak = client.leak != null;
  const doing = isOwn ? "leasepool's own work" : `${client.doing} for ${duration(client.doing_seconds)}`;
  const texts = [isOwn ? null : String(client.id), client.application_name, duration(held_seconds), doing,
    isOwn ? null : client.user, isOwn ? null : client.address, String(pid), pinned];
  const cell = ([heading, name], index) => el(`td.${name}${texts[index] ? "" : ".empty"}`,
    { "data-heading": heading, ...(name === "pid" && { title: `${login} at ${server}` }) },
    name === "pid" ? texts[index] : clipped("span", texts[index]));
  const note = (label, ...text) => el("tr.note", {}, el("td", { colspan: HOLDER_COLUMNS.length },
    el("div.statement", {}, el("span.toned", {}, `${label}  `), ...text)));
  return el(isLeak ? "tbody.bad" : lease_warning ? "tbody.warn" : "tbody", { "data-key": `${server} ${pid}` },
    el("tr", {}, HOLDER_COLUMNS.map(cell)), isLeak && note("✕ Leak", el("code", {}, client.leak)),
    lease_warning && note("▲ Lease ends",
      `It will be ended in ${wholeDuration(lease_warning.ends_at - now)} if it still has ${lease_warning.holding}.`));
}

// The server sends leaks first, then clients that a lease will end, then those that have held longest.
function holders({ connections, in_use }, now) {
  const lent = connections.filter(connection => connection.client);
  const headings = HOLDER_COLUMNS.map(([heading, , width]) => el("th", { style: `width:${width}%` }, heading));
  return el("div", {}, el("h3", {}, "Who holds what"),
    lent.length ? el("table", {}, el("thead", {}, el("tr", {}, headings)), lent.map(each => holder(each, now)))
      : el("p.muted", {}, "No connection is lent."),
    in_use > lent.length && el("small", {}, `and ${in_use - lent.length} more`));
}

// The last entry has the reads that the primary has served in place of a replica, and why.
function replicas({ replicas: status }) {
  if (!status) return null;
  const entry = (name, figures, detail) => el("div", { "data-key": name }, el("dt", {}, name), el("dd", {}, figures),
    detail && el("dd.detail.muted", {}, detail));
  const replica = ({ server, state, detail, lag_seconds, share }) => entry(server,
    [el(state === "serving" ? "span" : "span.toned.warn", {}, state === "serving" ? state : `left out: ${state}`),
      ` · lag ${duration(lag_seconds)} · ${percent(share)} of reads`], detail);
  const reasons = Object.entries(status.fallbacks).filter(([, count]) => count > 0).sort((a, b) => b[1] - a[1]);
  return el("div", {}, el("h3", {}, "Replicas"), el("dl.replicas", {}, status.servers.map(replica),
    entry("Fell back to the primary", `${percent(status.fallback_share)} of reads`,
      reasons.map(([reason, count]) => `${reason} ${count}`).join(", ") || null)));
}

const budgetNumbers = budget => budget && {
  [`Budget ${budget.name}`]: budget.connections, Members: budget.members, Demand: budget.demand,
  Share: budget.is_standing_back ? "standing back" : budget.has_control ? budget.share : "not connected" };

// Neither time moves when the lease is renewed. While renewals fail, what counts is the time until it expires.
function leaseNumbers({ has_lease, next_rotation_at, hard_end_at, credentials, diagnosis }, now) {
  if (!has_lease) return {};
  const isFailing = [diagnosis, ...diagnosis.also].some(({ state }) => state === "credentials_failing");
  const expiries = credentials.filter(({ state }) => state === "current").map(({ expires_at }) => expires_at);
  return {
    "Next rotation": next_rotation_at == null ? "none planned" : countdown(next_rotation_at, now, "due"),
    "Hard end": hard_end_at == null ? "not known" : countdown(hard_end_at, now, "now"),
    ...(isFailing && expiries.length > 0 &&
      { "Expires unless renewed": el("span.toned.bad", {}, countdown(Math.max(...expiries), now, "now")) }),
  };
}

function details(pool, now) {
  const numbers = { "In use": `${pool.in_use} / ${pool.size_limit}`, Idle: pool.idle, Waiting: pool.waiting,
    Clients: pool.clients, ...(pool.listening_clients > 0 && { Listening: pool.listening_clients }),
    "Usual query time": pool.usual_query_seconds == null ? "not known" : duration(pool.usual_query_seconds),
    ...leaseNumbers(pool, now), ...budgetNumbers(pool.budget) };
  const figure = ([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value));
  return [el("dl", {}, Object.entries(numbers).map(figure)), replicas(pool), charts(pool), timeline(pool, now),
    holders(pool, now)];
}
