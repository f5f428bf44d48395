export { ApiError, call, download, openSocket, request, withQuery } from "./calls";
export { type Feed, useFeed } from "./feeds";
export { useViewer, type Viewer } from "./session";
