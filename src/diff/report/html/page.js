"use strict";
const root = document.documentElement;
const cards = [...document.querySelectorAll(".card")];
let current = -1;

function select(index) {
  if (!cards[index]) return;
  current = index;
  document.querySelectorAll(".current").forEach(element => element.classList.remove("current"));
  cards[index].classList.add("current");
  cards[index].scrollIntoView({ block: "nearest" });
  const row = document.getElementById("at-" + cards[index].id)?.closest(".step");
  row?.classList.add("current");
  row?.scrollIntoView({ block: "center" });
}

function selectByAddress() {
  select(cards.findIndex(card => "#" + card.id === location.hash));
}

function switchTheme() {
  const shown = root.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  root.dataset.theme = shown === "dark" ? "light" : "dark";
}

const next = () => select(current + 1);
const previous = () => select(current - 1);
const keys = { n: next, j: next, ArrowRight: next, p: previous, k: previous, ArrowLeft: previous, t: switchTheme };

addEventListener("keydown", event => {
  if (!(event.ctrlKey || event.metaKey || event.altKey)) keys[event.key]?.();
});
addEventListener("hashchange", selectByAddress);
document.getElementById("theme").addEventListener("click", switchTheme);
document.getElementById("steps").addEventListener("click", event => event.target.closest(".step")?.classList.toggle("wide"));
cards.forEach((card, index) => card.addEventListener("click", () => select(index)));

root.classList.add("scripted");
select(0);
selectByAddress();
