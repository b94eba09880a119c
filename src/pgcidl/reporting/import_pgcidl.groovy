// Adds pgcidl's maps to every image of the open QuPath project. Written for QuPath 0.5 and later.
// Choose the folder that `pgcidl qupath` wrote, or give it as the argument. Afterwards, File > Reload data shows the open image's map.
import qupath.fx.dialogs.FileChoosers
import qupath.lib.common.GeneralTools
import qupath.lib.io.GsonTools
import qupath.lib.io.PathIO
import qupath.lib.objects.PathObjectTools
import java.awt.geom.AffineTransform

def given = binding.hasVariable("args") ? args : []
def folder = given ? new File(given[0]) : FileChoosers.promptForDirectory("The folder with pgcidl-slides.json", null)
if (folder == null) return
def index = new File(folder, "pgcidl-slides.json").getText("UTF-8")
def slides = GsonTools.getInstance().fromJson(index, Map).slides

def entries = getProject().getImageList()
for (entry in entries) {
    def path = entry.getURIs().findResult { GeneralTools.toPath(it) }
    def found = slides.findAll { it.name == path?.fileName?.toString() }
    // A DICOM slide is named after its folder.
    if (!found) found = slides.findAll { it.name == path?.parent?.fileName?.toString() }
    if (found.size() > 1) found = found.findAll { it.path == path.toString() }
    if (found.size() != 1) {
        println "${entry.imageName}: no single slide has this file name"
        continue
    }
    def data = entry.readImageData()
    // Our map has a file's scenes side by side. Of several of one size, they follow in order.
    def fits = { width, height -> width == data.server.width && height == data.server.height }
    def scenes = found[0].scenes.findAll { fits(it[1], it[2]) }
    def before = scenes.size() < 2 ? 0 : entries.takeWhile { it != entry }.count { other ->
        other.getURIs() as List == entry.getURIs() as List &&
            other.serverBuilder.build().withCloseable { fits(it.width, it.height) }
    }
    def scene = found[0].scenes ? scenes[before] : [0, Integer.MAX_VALUE]
    def isOurs = { object ->
        object.name?.startsWith("pgcidl: ") || object.measurementList.containsKey("pgcidl score")
    }
    if (scene == null) {
        println "${entry.imageName}: is none of the scenes that were analysed"
    } else if (data.hierarchy.getFlattenedObjectList(null).any(isOurs)) {
        println "${entry.imageName}: already has a map"
    } else {
        def objects = found[0].files.collectMany { PathIO.readObjects(new File(folder, it)) }
        def left = scene[0], shift = AffineTransform.getTranslateInstance(-left, 0)
        objects = objects.findAll { it.ROI.boundsX < left + scene[1] && it.ROI.boundsX + it.ROI.boundsWidth > left }
        data.hierarchy.addObjects(left ? objects.collect { PathObjectTools.transformObject(it, shift, true) } : objects)
        entry.saveImageData(data)
        println "${entry.imageName}: imported"
    }
    data.server.close()
}
