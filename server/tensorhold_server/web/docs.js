// Swagger UI on the server's routes. "Try it out" uses the web page's token unless it is given another.

import { findToken } from "./lib/session.js";

const token = await findToken();

SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#routes",
  validatorUrl: null, // the default is a service on the internet
  defaultModelsExpandDepth: -1,
  showMutatedRequest: false, // or the token would be on the screen
  requestInterceptor(request) {
    if (token) request.headers.Authorization ??= `Bearer ${token}`;
    return request;
  },
});
