// Adds pgcidl's maps to every image of the open QuPath project. Written for QuPath 0.5 and later.
// Choose the folder that `pgcidl qupath` wrote. Afterwards, File > Reload data shows the open image's map.
import qupath.fx.dialogs.FileChoosers
import qupath.lib.common.GeneralTools
import qupath.lib.io.GsonTools
import qupath.lib.io.PathIO

def folder = FileChoosers.promptForDirectory("The folder with pgcidl-slides.json", null)
if (folder == null) return
def index = new File(folder, "pgcidl-slides.json").getText("UTF-8")
def slides = GsonTools.getInstance().fromJson(index, Map).slides

for (entry in getProject().getImageList()) {
    def path = entry.getURIs().findResult { GeneralTools.toPath(it) }
    def found = slides.findAll { it.name == path?.fileName?.toString() }
    if (found.size() > 1) found = found.findAll { it.path == path.toString() }
    if (found.size() != 1) {
        println "${entry.imageName}: no single slide has this file name"
        continue
    }
    def data = entry.readImageData()
    def isOurs = { object ->
        object.name?.startsWith("pgcidl: ") || object.measurementList.containsKey("pgcidl score")
    }
    if (data.hierarchy.getFlattenedObjectList(null).any(isOurs)) {
        println "${entry.imageName}: already has a map"
    } else {
        found[0].files.each { data.hierarchy.addObjects(PathIO.readObjects(new File(folder, it))) }
        entry.saveImageData(data)
        println "${entry.imageName}: imported"
    }
    data.server.close()
}
