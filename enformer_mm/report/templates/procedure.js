// The cards are paginated, so rendering time does not depend on the number of findings.
const PAGE_SIZE = 24;
const getElement = (id) => document.getElementById(id);
const video = document.querySelector("video");
const classes = JSON.parse(getElement("classes").textContent);
const events = JSON.parse(getElement("events").textContent).map(([event, thumbnail]) => {
  return { ...event, thumbnail, lane: classes.indexOf(event.finding) };
});
const duration = Number(getElement("timeline").dataset.seconds);
const formatPercent = (seconds) => `${(100 * seconds) / duration}%`;
let startIndex = 0;
let selectedEvent = null;

function formatTime(seconds, decimals = 1) {
  const text = new Date(1000 * seconds).toISOString().slice(11, decimals ? 20 + decimals : 19);
  return text.replace(duration < 3600 ? /^00:0?/ : /^0/, "");
}

const formatName = (event) => `${event.finding} #${event.id}`;
const formatTimeRange = (event) => `${formatTime(event.first_seen)}–${formatTime(event.last_seen)}`;

function listFilteredEvents() {
  const [lane, order] = [getElement("class").selectedIndex - 1, getElement("order").value];
  const filtered = events.filter((event) => lane < 0 || event.lane === lane);
  return filtered.sort((a, b) => a[order] - b[order]);
}

function createCard(event) {
  const button = getElement("card").content.firstElementChild.cloneNode(true);
  const [thumbnail, name, times, details] = button.children;
  const frames = `${event.frames} frame${event.frames === 1 ? "" : "s"}`;
  thumbnail.src = event.thumbnail;
  name.textContent = formatName(event);
  times.textContent = formatTimeRange(event);
  details.textContent = `${frames}, peak ${event.peak_confidence.toFixed(2)}`;
  button.classList.add(`series${event.lane % 6}`);
  button.classList.toggle("chosen", event === selectedEvent);
  button.onclick = () => selectEvent(event);
  return (event.card = button);
}

function showPage(firstIndex) {
  const filtered = listFilteredEvents();
  const end = Math.min((startIndex = firstIndex) + PAGE_SIZE, filtered.length);
  const cards = filtered.slice(startIndex, end).map(createCard);
  document.querySelector(".gallery").replaceChildren(...cards);
  const range = `${startIndex + 1}–${end} of ${filtered.length}`;
  getElement("position").textContent = end ? range : "Nothing was found";
  getElement("previous").disabled = startIndex === 0;
  getElement("next").disabled = end === filtered.length;
}

function seekVideo(seconds) {
  // Without the offset, rounding error could select the preceding frame.
  video.currentTime = seconds + 0.001;
  getElement("playhead").style.left = formatPercent(seconds);
}

function selectEvent(event) {
  document.querySelectorAll(".chosen").forEach((element) => element.classList.remove("chosen"));
  selectedEvent = event;
  if (!event.card?.isConnected) {
    if (!listFilteredEvents().includes(event)) getElement("class").selectedIndex = 0;
    showPage(PAGE_SIZE * Math.floor(listFilteredEvents().indexOf(event) / PAGE_SIZE));
  }
  for (const element of [event.card, event.bar]) element.classList.add("chosen");
  video.pause();
  seekVideo(event.best_seconds);
  video.scrollIntoView({ block: "nearest" });
}

// Draws one class of the timeline. Events that overlap in time get separate rows, up to four.
function drawLane(lane, index) {
  const laneEvents = events.filter((event) => event.lane === index);
  const rowEnds = [];
  for (const event of laneEvents) {
    const availableRow = rowEnds.findIndex((end) => end < event.first_seen);
    event.row = availableRow < 0 ? Math.min(rowEnds.length, 3) : availableRow;
    rowEnds[event.row] = Math.max(event.last_seen, rowEnds[event.row] ?? 0);
  }
  const createSvgElement = (tag) => document.createElementNS(lane.namespaceURI, tag);
  for (const event of laneEvents) {
    event.bar = lane.appendChild(createSvgElement("rect"));
    const attributes = {
      x: formatPercent(event.first_seen),
      width: formatPercent(Math.max(event.last_seen - event.first_seen, duration / 2000)),
      y: 3 + (25 * event.row) / rowEnds.length,
      height: 25 / rowEnds.length - 3,
      opacity: Math.min(0.35 + (event.frames * event.peak_confidence) / 25, 1),
    };
    for (const name in attributes) event.bar.setAttribute(name, attributes[name]);
    const tooltip = event.bar.appendChild(createSvgElement("title"));
    tooltip.textContent = `${formatName(event)}, ${formatTimeRange(event)}`;
  }
}

function drawTicks() {
  const steps = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600 * Math.ceil(duration / 28800)];
  const step = steps.find((seconds) => duration / seconds <= 8);
  for (let seconds = 0; seconds < 0.94 * duration; seconds += step) {
    const tick = getElement("ticks").appendChild(document.createElement("span"));
    tick.textContent = formatTime(seconds, 0);
    tick.style.left = formatPercent(seconds);
  }
}

getElement("lanes").onclick = ({ target, clientX }) => {
  const { left, width } = getElement("lanes").getBoundingClientRect();
  const event = events.find(({ bar }) => bar === target);
  if (event) selectEvent(event);
  // A click in a bar wider than 12 pixels seeks to the clicked time, not to the best frame.
  if (!event || target.getBoundingClientRect().width > 12) {
    seekVideo((duration * (clientX - left)) / width);
  }
};
video.ontimeupdate = () => (getElement("playhead").style.left = formatPercent(video.currentTime));
video.onerror = () => ([video.hidden, getElement("no-video").hidden] = [true, false]);
if (video.error) video.onerror();
getElement("order").onchange = getElement("class").onchange = () => showPage(0);
getElement("previous").onclick = () => showPage(startIndex - PAGE_SIZE);
getElement("next").onclick = () => showPage(startIndex + PAGE_SIZE);
document.querySelectorAll(".lane svg").forEach(drawLane);
drawTicks();
showPage(0);
