// Give each cell of a wide table its heading, so that the style sheet can stack rows on a phone.
document.addEventListener("DOMContentLoaded", () => {
  for (const table of document.querySelectorAll("table.table:not(.dataframe), table.cisi-words")) {
    const headings = [...table.querySelectorAll("thead th")].map((cell) => cell.textContent.trim());
    const words = table.textContent.trim().split(/\s+/).length / table.querySelectorAll("td").length;
    if (headings.length < 3 || words < 1.7) continue;
    table.classList.add("cisi-stacked");
    for (const row of table.tBodies[0].rows) {
      [...row.cells].forEach((cell, column) => (cell.dataset.heading = headings[column]));
    }
  }
});
