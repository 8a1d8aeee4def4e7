const form = document.querySelector("form");

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const errorElement = form.querySelector(".error");
  errorElement.textContent = "";
  try {
    const response = await fetch("/api/session", {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify(Object.fromEntries(new FormData(form))),
    });
    if (response.ok) return location.replace(form.dataset.next);
    errorElement.textContent = (await response.json()).detail;
  } catch {
    errorElement.textContent = "The console does not respond.";
  }
  form.elements.password.select();
});
