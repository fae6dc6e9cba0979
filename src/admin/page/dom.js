// Builds and updates elements, and formats numbers.

const NONE = "–";

// Strings become text nodes, so nothing that a client sent is ever parsed as markup.
function el(tagAndClasses, attributes, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const node = tag === "svg" || tag === "path"
    ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  if (classes.length) node.setAttribute("class", classes.join(" "));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter(child => child != null && child !== false));
  return node;
}
const clipped = (tag, text) => el(`${tag}.clip`, { title: text ?? "" }, text || NONE);
const labels = (tag, texts) => el(tag, {}, texts.map(text => el("span", {}, text)));

// Changes only what differs, so that selections, focus and scroll positions outlive a refresh.
function patch(live, fresh) {
  if (live.nodeType === Node.TEXT_NODE) {
    if (live.data !== fresh.data) live.data = fresh.data;
    return live;
  }
  for (const name of live.getAttributeNames()) if (!fresh.hasAttribute(name)) live.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (live.getAttribute(name) !== value) live.setAttribute(name, value);
  const unmatched = [...live.childNodes];
  const wanted = [...fresh.childNodes].map(child => {
    const index = unmatched.findIndex(old => old.nodeName === child.nodeName && keyOf(old) === keyOf(child));
    return index < 0 ? child : patch(unmatched.splice(index, 1)[0], child);
  });
  unmatched.forEach(old => old.remove());
  wanted.forEach((child, index) => {
    if (live.childNodes[index] === child) return;
    // Moving a node drops its selection, so those in its way move instead.
    if (child.contains(selectedNode)) while (live.childNodes[index] !== child) live.childNodes[index].remove();
    else live.insertBefore(child, live.childNodes[index] ?? null);
  });
  return live;
}
const keyOf = node => node.dataset?.key;
let selectedNode = null;

const rounded = value => String(Number(value.toFixed(value < 10 ? 1 : 0)));
const percent = share => `${Math.round(share * 100)}%`;
const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const wholeDuration = seconds => duration(Math.max(0, Math.round(seconds)));
const countdown = (at, now, whenPast) => at - now < 0.5 ? whenPast : `in ${wholeDuration(at - now)}`;
function duration(seconds) {
  if (seconds == null) return NONE;
  if (seconds <= 0) return "0s";
  if (seconds < 0.001) return `${rounded(seconds * 1e6)}µs`;
  if (seconds < 1) return `${rounded(seconds * 1e3)}ms`;
  if (seconds < 59.5) return `${rounded(seconds)}s`;
  const whole = Math.round(seconds);
  const [size, unit, restSize, restUnit] =
    [[86400, "d", 3600, "h"], [3600, "h", 60, "m"], [60, "m", 1, "s"]].find(([size]) => whole >= size);
  const rest = Math.floor(whole % size / restSize);
  return `${Math.floor(whole / size)}${unit}${rest ? ` ${rest}${restUnit}` : ""}`;
}
