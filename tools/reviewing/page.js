// page.py has the data's form. All state is the log of decisions, which `replay` turns into names and labels.
"use strict";
const $ = (selector) => document.querySelector(selector);
const make = (tag, fields) => Object.assign(document.createElement(tag), fields);
const data = JSON.parse($("#data").textContent);
const [GENERATED, GIVEN, ENROLLED] = [0, 1, 2];
const complain = (textContent) => $("#warnings").append(make("p", { textContent }));
const lower = (text) => text.normalize("NFKC").toLowerCase();
const plain = (name) => lower(name).replace(/(^|\/)([^\d/]*)0+(?=\d)/g, "$1$2"); // as `loosely` in data/identities.py

// ---- Decisions. A step is {at, choice} with a candidate or null, {at, name} for a new identity, or {identity, name}.

let log, state;

function replay() {
  const decided = new Map(log.filter((step) => "at" in step).map((step) => [step.at, step]));
  const identities = new Map(Object.entries(data.identities).map(([id, [name, kind]]) => [+id, { name, kind }]));
  const named = new Map([...identities.values()].map((each) => [plain(each.name), each]));
  const root = (each) => (each?.into ? root(each.into) : each);
  const find = (id) => root(identities.get(id));
  const merge = (one, other) => {
    if (one === other || (one.kind === ENROLLED && other.kind === ENROLLED)) return;
    if (one.kind > other.kind) [one, other] = [other, one];
    one.into = other;
  };
  const call = (identity, name) => {
    const other = root(named.get(plain(name)));
    const isTaken = other && other !== identity && plain(other.name) === plain(name);
    if (identity.kind === ENROLLED) return;
    if (isTaken) merge(Object.assign(identity, { kind: GENERATED }), other);
    else named.set(plain(name), Object.assign(identity, { name, kind: GIVEN }));
  };
  const moves = [];
  log.forEach((step, place) => {
    if (!("at" in step)) return find(step.identity) && call(find(step.identity), step.name);
    if (decided.get(step.at) !== step) return;
    const { candidates, identity, rows } = data.cases[step.at];
    const id = step.name ? -1 - place : candidates[step.choice]?.identity;
    if (step.name) call(identities.set(id, {}).get(id), step.name);
    if (identity === null) moves.push([rows, id]);
    else if (id !== undefined) merge(find(identity), find(id));
  });
  moves.sort(([one], [other]) => other.length - one.length); // a decision on one image outweighs that on its group
  const moved = new Map(moves.flatMap(([rows, id]) => rows.map((row) => [row, id])));
  const nameOf = (id) => find(id)?.name ?? "";
  const identityOf = (row) => (moved.has(row) ? moved.get(row) : data.labels[row]);
  state = { decided, identities, find, moved, nameOf, identityOf, labelOf: (row) => nameOf(identityOf(row)) };
}

const stored = (mode) => request.result.transaction("logs", mode).objectStore("logs");

function load() {
  const before = log;
  stored("readonly").get(data.key).onsuccess = ({ target }) => {
    if (log !== before || JSON.stringify(target.result ?? []) === JSON.stringify(log)) return;
    log = target.result ?? [];
    replay();
    go(data.cases.findIndex((_, number) => !state.decided.has(number)));
  };
}

function record(steps) {
  const store = stored("readwrite");
  store.put(steps, data.key);
  store.transaction.onabort = () => complain("This browser can't keep the decisions, so save before you leave.");
  store.transaction.commit();
  log = steps;
  replay();
}

function decide(step) {
  const [before, later] = [at, listed.slice(listed.indexOf(at) + 1)];
  record([...log, { at, ...step }]);
  go(later.find((each) => !state.decided.has(each)) ?? listed.find((each) => !state.decided.has(each)) ?? before);
}

function ask(question, name, then) {
  const names = new Set([...state.identities.keys()].map(state.nameOf));
  $("#names").replaceChildren();
  for (const value of [...names].slice(0, 5000)) $("#names").append(make("option", { value }));
  $("dialog label").textContent = question;
  $("#name").value = name;
  $("form").onsubmit = (event) => {
    event.preventDefault();
    $("dialog").close();
    then($("#name").value.trim());
  };
  $("dialog").showModal();
  $("#name").select();
}

function table() {
  const asText = (name) => (name && new RegExp(data.needs_apostrophe).test(name) ? `'${name}` : name);
  const [titles, ...rows] = data.table;
  if (!data.only_decisions) {
    const note = (row) => (state.moved.has(row) ? "reviewed" : "");
    return [[...titles, "note"], ...rows.map((cells, row) => [...cells.with(1, asText(state.labelOf(row))), note(row)])];
  }
  const renamed = Object.entries(data.identities).filter(([id, [name]]) => state.nameOf(+id) !== name);
  return [
    titles,
    ...renamed.map(([id, [name]]) => ["", asText(name), "", asText(state.nameOf(+id))]),
    ...[...state.moved.keys()].map((row) => [...rows[row], asText(state.labelOf(row))]),
  ];
}

function save() {
  const lines = table().map((cells) => cells.map((cell) => `"${cell.replaceAll('"', '""')}"`).join(",") + "\n");
  const href = URL.createObjectURL(new Blob(["\ufeff", lines.join("")], { type: "text/csv" }));
  make("a", { href, download: data.only_decisions ? "decisions.csv" : "reviewed.csv" }).click();
}

// ---- The two pictures

class Side {
  constructor(section) {
    [this.heading, this.view, this.caption, this.strip] = section.children;
    this.view.onwheel = (event) => {
      event.preventDefault();
      this.zoom(event.deltaY < 0 ? 1.25 : 0.8, event.offsetX, event.offsetY);
    };
    this.view.onpointermove = (event) => event.buttons && this.move(event.movementX, event.movementY);
    this.view.ondblclick = () => this.fit();
    new ResizeObserver(() => this.fit()).observe(this.view);
  }

  show(numbers, place = 0) {
    const source = (each) => (each.jpeg ? `data:image/jpeg;base64,${each.jpeg}` : "");
    const picture = data.pictures[numbers[place]] ?? { name: "It has no other image." };
    Object.assign(this, { numbers, place, picture });
    this.caption.textContent = picture.name;
    this.strip.replaceChildren(...numbers.map((number, i) => make("img", {
      src: source(data.pictures[number]), className: i === place ? "shown" : "", onclick: () => this.show(numbers, i),
    })));
    this.view.replaceChildren();
    if (picture.jpeg) this.view.append(make("img", { src: source(picture), corners: picture.part }));
    if (picture.file) {
      this.view.append(make("img", { src: picture.file, corners: picture.whole, onerror: (e) => e.target.remove() }));
    }
    if (picture.box) this.view.append(make("div", { corners: picture.box }));
    this.fit();
  }

  turn(step) {
    this.show(this.numbers, (this.place + step + this.numbers.length) % this.numbers.length);
  }

  fit() {
    const [x1, y1, x2, y2] = this.picture?.part ?? [0, 0, 1, 1];
    const [width, height] = [this.view.clientWidth, this.view.clientHeight];
    this.scale = Math.min(width / (x2 - x1), height / (y2 - y1));
    this.x = this.y = 0;
    this.move((width - this.scale * (x1 + x2)) / 2, (height - this.scale * (y1 + y2)) / 2);
  }

  zoom(factor, x = this.view.clientWidth / 2, y = this.view.clientHeight / 2) {
    this.scale *= factor;
    this.move((this.x - x) * (factor - 1), (this.y - y) * (factor - 1));
  }

  move(right, down) {
    [this.x, this.y] = [this.x + right, this.y + down];
    for (const layer of this.view.children) {
      const [x1, y1, x2, y2] = layer.corners.map((pixels) => pixels * this.scale);
      layer.style.cssText = `left:${this.x + x1}px; top:${this.y + y1}px; width:${x2 - x1}px; height:${y2 - y1}px`;
    }
  }
}

// ---- The list of cases, and the one that is shown

const sides = [new Side($("#left")), new Side($("#right"))];
const options = data.cases.map((_, value) => make("option", { value }));
let listed, at, choice;

const leftOf = ({ identity, rows }) => identity ?? state.identityOf(rows[0]);
const subjectOf = (each) => state.nameOf(leftOf(each));

function matches(each, words) {
  const files = each.pictures.map((number) => data.pictures[number].name);
  const names = [subjectOf(each), ...each.candidates.map(({ identity }) => state.nameOf(identity))];
  return [...files, ...names].some((text) => lower(text).includes(words));
}

function go(wanted, candidate = state.decided.get(wanted)?.choice ?? 0) {
  const [words, kind, undecided] = [lower($("#filter").value.trim()), $("#kind").value, $("#undecided").checked];
  listed = [];
  data.cases.forEach((each, number) => {
    const isDecided = state.decided.has(number);
    const hidden = Boolean((kind && each.kind !== kind) || (undecided && isDecided) || (words && !matches(each, words)));
    const text = `${isDecided ? "✓" : ""} ${number + 1}. ${subjectOf(each) || "(no name)"}`.trim();
    if (options[number].hidden !== hidden) options[number].hidden = hidden;
    if (options[number].textContent !== text) options[number].textContent = text;
    if (!hidden) listed.push(number);
  });
  [at, choice] = listed.includes(wanted) ? [wanted, candidate] : [listed[0], 0];
  $("#status").textContent = `${data.cases.length - state.decided.size} of ${data.cases.length} cases left`;
  $("#undo").disabled = !log.length;
  $("main").hidden = at === undefined;
  if (at !== undefined) show(data.cases[at]);
}

function show(each) {
  const [isMerge, candidate] = [each.identity !== null, each.candidates[choice]];
  const ends = [each.identity, candidate.identity].map(state.find);
  const what = isMerge ? "" : each.rows.length > 1 ? `${each.rows.length} images, now: ` : "This image, now: ";
  $("#cases").value = at;
  $("#question").replaceChildren(make("b", { textContent: each.kind }), ` ${each.note}`);
  if (isMerge && ends[0] === ends[1]) $("#question").append(" They are one now.");
  sides[0].heading.textContent = what + (subjectOf(each) || "no name") + (state.decided.has(at) ? " ✓" : "");
  sides[1].heading.replaceChildren(...each.candidates.map(({ identity, cosine }, number) => make("button", {
    textContent: `${number + 1}: ${state.nameOf(identity)} (${cosine.toFixed(3)})`,
    className: number === choice ? "shown" : "",
    onclick: () => go(at, number),
  })));
  $("#reject").textContent = isMerge ? "Reject: keep apart" : "Reject: leave out";
  $("#accept").disabled = isMerge && ends[0] !== ends[1] && ends.every(({ kind }) => kind === ENROLLED);
  sides[0].show(each.pictures);
  sides[1].show(candidate.pictures);
}

function rename(identity) {
  const name = state.nameOf(identity);
  if (!name || state.find(identity).kind === ENROLLED) { // it still asks, or what is typed next would act as keys
    return ask(name ? "A gallery's name can't change here." : "It has no name yet; N gives it one.", name, () => {});
  }
  ask(`Another name for all of ${name}`, name, (name) => {
    record([...log, { identity, name }]);
    go(at, choice);
  });
}

$("#accept").onclick = () => decide({ choice });
$("#reject").onclick = () => decide({ choice: null });
$("#new").onclick = () => ask("Its name", `new-${data.key.slice(0, 5)}-${at + 1}`, (name) => decide({ name }));
$("#rename").onclick = () => rename(data.cases[at].candidates[choice].identity);
$("#rename-left").onclick = () => rename(leftOf(data.cases[at]));
$("#save").onclick = save;
$("#undo").onclick = () => {
  const last = log.at(-1);
  record(log.slice(0, -1));
  go(last.at ?? at);
};
$("#filter").oninput = () => go(at);
$("nav").onchange = ({ target }) => {
  go(target.id === "cases" ? +target.value : at);
  target.blur(); // so that the keys work again
};
onerror = (message) => complain(`That was not done: ${message}`);
onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("#filter, dialog[open] *")) return;
  const [key, isShown] = [event.key.toLowerCase(), at !== undefined];
  const button = [...document.querySelectorAll("[data-key]")].find((each) => each.dataset.key === key);
  const [step, turn] = [{ arrowdown: 1, arrowup: -1 }[key], { arrowright: 1, arrowleft: -1 }[key]];
  const factor = { "+": 1.5, "=": 1.5, "-": 1 / 1.5, 0: 0 }[key];
  if (button?.offsetParent) event.repeat || button.click();
  else if (step) go(listed[listed.indexOf(at) + step] ?? at);
  else if (isShown && turn) sides.forEach((side) => side.turn(turn));
  else if (factor !== undefined) sides.forEach((side) => (factor ? side.zoom(factor) : side.fit()));
  else if (isShown && data.cases[at].candidates[key - 1]) go(at, key - 1);
  else return;
  event.preventDefault();
};

document.title = $("h1").textContent = data.title;
for (const part of ["warnings", "summary"]) {
  for (const textContent of data[part]) $(`#${part}`).append(make("p", { textContent }));
}
for (const kind of new Set(data.cases.map((each) => each.kind))) $("#kind").append(make("option", { text: kind }));
for (const option of options) $("#cases").append(option);
$("#save").disabled = !data.table.length;
$("details").open = !data.cases.length;
const request = indexedDB.open("shardhead"); // for a file, Chrome's localStorage is now and then empty after a reload
request.onupgradeneeded = () => request.result.createObjectStore("logs");
request.onerror = () => complain("This browser lets a file store nothing: allow that, or use another.");
request.onsuccess = () => {
  load();
  onfocus = load; // another tab may have decided meanwhile
};
