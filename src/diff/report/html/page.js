"use strict";
const root = document.documentElement;
const cards = [...document.querySelectorAll(".card")];
const search = document.getElementById("search");
const narrow = matchMedia("(max-width: 760px)");
let current = -1;
let matches = [];
let match = -1;

function openFolds(element) {
  for (let fold = element.parentElement.closest("details"); fold; fold = fold.parentElement.closest("details")) {
    fold.open = true;
  }
}

// On a narrow screen the whole page scrolls, so only one of a card and its step can be in sight.
function select(index, scrolls) {
  const card = cards[index];
  if (!card) return;
  current = index;
  document.querySelectorAll(".current").forEach(element => element.classList.remove("current"));
  card.classList.add("current");
  const step = document.getElementById("at-" + card.id)?.closest(".step");
  step?.classList.add("current");
  if (!narrow.matches) step?.scrollIntoView({ block: "center" });
  if (scrolls) card.scrollIntoView({ block: "nearest" });
}

function setAddress(element) {
  if (element.id) history.replaceState(null, "", "#" + element.id);
}

function choose(index) {
  select(index, true);
  if (cards[index]) setAddress(cards[index]);
}

function showStep(step) {
  openFolds(step);
  if (step.tagName === "DETAILS") step.open = true;
  step.scrollIntoView({ block: "center" });
  setAddress(step);
}

function followAddress() {
  const target = document.getElementById(location.hash.slice(1));
  if (target?.classList.contains("card")) select(cards.indexOf(target), true);
  if (target?.classList.contains("step")) showStep(target);
}

function findMatches() {
  const wanted = search.value.toLowerCase();
  const has = element => element.textContent.toLowerCase().includes(wanted);
  matches.forEach(element => element.classList.remove("match"));
  matches = wanted ? [...document.querySelectorAll(".card, .step")].filter(has) : [];
  matches.forEach(element => element.classList.add("match"));
  cards.forEach(card => { card.hidden = wanted !== "" && !card.classList.contains("match"); });
  match = -1;
  document.getElementById("matches").textContent = wanted ? `${matches.length} found` : "";
}

function goToMatch(offset) {
  if (matches.length === 0) return;
  match = (Math.max(match, offset < 0 ? 0 : -1) + offset + matches.length) % matches.length;
  document.getElementById("matches").textContent = `${match + 1} of ${matches.length}`;
  const index = cards.indexOf(matches[match]);
  if (index >= 0) choose(index);
  else showStep(matches[match]);
}

function switchTheme() {
  const shown = root.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  root.dataset.theme = shown === "dark" ? "light" : "dark";
}

function move(offset) {
  let index = current + offset;
  while (cards[index]?.hidden) index += offset;
  choose(index);
}

const next = () => move(1);
const previous = () => move(-1);
const keys = { n: next, j: next, p: previous, k: previous, t: switchTheme, "/": () => search.focus() };

addEventListener("keydown", event => {
  if (event.target === search) {
    if (event.key === "Enter") goToMatch(event.shiftKey ? -1 : 1);
    if (event.key === "Escape") search.blur();
  } else if (keys[event.key] && !(event.ctrlKey || event.metaKey || event.altKey)) {
    event.preventDefault();
    keys[event.key]();
  }
});
addEventListener("hashchange", followAddress);
search.addEventListener("input", findMatches);
document.getElementById("theme").addEventListener("click", switchTheme);
document.getElementById("steps").addEventListener("click", event => {
  const step = event.target.closest("summary")?.closest(".step");
  if (step) setAddress(step);
});
cards.forEach((card, index) => card.addEventListener("click", event => {
  const link = event.target.closest("a");
  if (link && !link.classList.contains("head")) return;
  event.preventDefault();
  choose(index);
}));

root.classList.add("scripted");
select(0, false);
followAddress();
