// The per-image table. It is paginated, so rendering time does not depend on the row count.
const PAGE_SIZE = 20;
const getElement = (id) => document.getElementById(id);
const rows = JSON.parse(getElement("rows").textContent);
const headers = [...getElement("images").tHead.rows[0].cells];
const isText = rows[0].map((value) => typeof value === "string");
const isCount = headers.map((header) => ["detections", "accuracy"].includes(header.textContent));
const compareText = new Intl.Collator(undefined, { numeric: true }).compare;
let startIndex = 0;

function renderRows() {
  const query = getElement("filter").value.toLowerCase();
  const matchesQuery = (value, column) => isText[column] && value.toLowerCase().includes(query);
  const filtered = rows.filter((row) => row.some(matchesQuery));
  const body = getElement("images").tBodies[0];
  body.replaceChildren();
  for (const row of filtered.slice(startIndex, startIndex + PAGE_SIZE)) {
    const tableRow = body.insertRow();
    row.forEach((value, column) => {
      const cell = tableRow.insertCell();
      cell.classList.toggle("text", isText[column]);
      cell.textContent = isText[column] ? value : (value?.toFixed(isCount[column] ? 0 : 3) ?? "–");
    });
  }
  const end = Math.min(startIndex + PAGE_SIZE, filtered.length);
  const first = Math.min(startIndex + 1, end);
  getElement("position").textContent = `${first}–${end} of ${filtered.length}`;
  getElement("previous").disabled = startIndex === 0;
  getElement("next").disabled = end === filtered.length;
}

function sortByColumn(column) {
  const sign = headers[column].ariaSort === "ascending" ? -1 : 1;
  headers.forEach((header) => (header.ariaSort = null));
  headers[column].ariaSort = sign > 0 ? "ascending" : "descending";
  rows.sort(({ [column]: a }, { [column]: b }) => {
    if (a === null || b === null) return (a === null) - (b === null);
    return sign * (isText[column] ? compareText(a, b) : a - b);
  });
  showPage(0);
}

function showPage(firstIndex) {
  startIndex = firstIndex;
  renderRows();
}

headers.forEach((header, column) => {
  header.classList.toggle("text", isText[column]);
  header.onclick = () => sortByColumn(column);
});
getElement("filter").oninput = () => showPage(0);
getElement("previous").onclick = () => showPage(startIndex - PAGE_SIZE);
getElement("next").onclick = () => showPage(startIndex + PAGE_SIZE);
renderRows();
