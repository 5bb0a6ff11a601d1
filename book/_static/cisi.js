// Give each cell of a wide table its heading, so that the style sheet can stack rows on a phone.
document.addEventListener("DOMContentLoaded", () => {
  for (const table of document.querySelectorAll("table.table:not(.dataframe), table.cisi-words")) {
    const headings = [...table.querySelectorAll("thead th")].map((cell) => cell.textContent.trim());
    const words = table.textContent.trim().split(/\s+/).length / table.querySelectorAll("td").length;
    if (headings.length < 3 || words < 1.7) continue;
    table.classList.add("cisi-stacked");
    for (const row of table.tBodies[0].rows) {
      [...row.cells].forEach((cell, column) => {
        const text = cell.textContent.trim();
        cell.classList.toggle("cisi-blank", !text);
        // The first cell is the row's title, and needs a heading only if it is a bare number.
        if (column || /^\d+$/.test(text)) cell.dataset.heading = headings[column];
      });
    }
  }
});
