/** Starts Swagger UI, without its online schema validator. */

Reflect.get(window, "SwaggerUIBundle")({ url: "openapi.json", dom_id: "#docs", validatorUrl: null });
